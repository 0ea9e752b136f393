"""A made-up device and network, for testing guards without a framework."""

from paddle_memsafe.guards.oversize import Forward
from paddle_memsafe.probes.readings import LimitKind, MemoryLimit
from paddle_memsafe.terms import DeviceKind


class FakeMemory:
    def __init__(self, free, device=DeviceKind.GPU, kind=LimitKind.CARD):
        self.free, self.total, self.device, self.kind = free, 2 * free, device, kind

    def limit(self):
        return MemoryLimit(self.total, self.free, self.kind)

    def release_cache(self):
        pass


class FakeNetwork:
    """Takes `per_pixel` bytes of `memory`, and notes the pixels of each call that is not a probe."""

    def __init__(self, memory, per_pixel=1000):
        self.memory, self.per_pixel = memory, per_pixel
        self.failures_to_come = 0
        self.max_pixels = float("inf")
        """A limit that measuring does not show."""
        self.calls, self.probes = [], []

    def call(self, pixels):
        self.calls.append(pixels)
        self.failures_to_come -= 1
        if self.failures_to_come >= 0 or pixels * self.per_pixel > self.memory.free or pixels > self.max_pixels:
            raise MemoryError
        return pixels

    def measure(self, side):
        self.probes.append(side)
        return side * side * self.per_pixel

    def forward(self, side, **changes):
        ways = {
            "run": lambda: self.call(side * side),
            "measure": self.measure,
            "run_tiled": self.call,
            "run_scaled": lambda size: self.call(size[0] * size[1]),
        }
        return Forward("page.png", 1, (side, side), **{**ways, **changes})
