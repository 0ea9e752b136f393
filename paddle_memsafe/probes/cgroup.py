"""The container's memory limit and usage, from cgroup v1 or v2. Files are only ever read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

__all__ = ["Cgroup", "ContainerMemory"]


@dataclass(frozen=True)
class ContainerMemory:
    limit: int
    used: int
    """Usage less inactive file pages, which the kernel drops before it kills anything."""
    cache: int
    """File pages, active or not, without shared memory."""
    active_cache: int
    """The part of `cache` that `used` includes."""

    @property
    def held(self) -> int:
        """Usage without any file pages."""
        return max(0, self.used - self.active_cache)

    @property
    def free(self) -> int:
        return max(0, self.limit - self.held)


@dataclass(frozen=True)
class _Names:
    limit: str
    usage: str
    events: str
    prefix: str


_V2 = _Names("memory.max", "memory.current", "memory.events", "")
_V1 = _Names("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control", "total_")
_HIGH = "memory.high"


class Cgroup:
    """The memory cgroup of this process. `root` and `proc` can point at folders that imitate the kernel's."""

    def __init__(self, root: Path = Path("/sys/fs/cgroup"), proc: Path = Path("/proc")) -> None:
        self._proc = proc
        paths = {}
        for line in _read(proc / "self" / "cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            paths.update(dict.fromkeys(controllers.split(","), path))
        self._names, top = (_V1, root / "memory") if "memory" in paths else (_V2, root)
        parts = Path(paths.get("memory", paths.get("", "/")).lstrip("/")).parts
        # Docker on v1 lists the host's path but mounts the container's own group at the top.
        folders = [top.joinpath(*parts[:depth]) for depth in range(len(parts), -1, -1)]
        self._folders = [folder for folder in folders if _read(folder / self._names.usage)]

    def memory(self, ram: int) -> ContainerMemory | None:
        """Figures for the group, this one or an ancestor, with the smallest limit; None if no limit is below `ram`.

        If that ancestor is not mounted, usage is that of the highest group that is. Other containers under the same
        ancestor are then not counted.
        """
        return self._under_smallest(self._limits(), ram)

    def throttle(self, ram: int) -> ContainerMemory | None:
        """The same for v2's `memory.high`. Above it the kernel slows processes down, and kills none."""
        return self._under_smallest(self._limits_in(_HIGH), ram)

    def limiting_group(self, ram: int) -> Path | None:
        """The folder of the group with the smallest limit of either kind. None if no limit is below `ram`."""
        limit, folder = min([*self._limits(), *self._limits_in(_HIGH)], default=(ram, None))
        return folder if limit < ram else None

    def throttlings(self) -> int:
        """How often a group that has a `memory.high` has gone over it."""
        return sum(_counters(folder / _V2.events).get("high", 0) for _, folder in self._limits_in(_HIGH))

    def oom_kills(self) -> int | None:
        """How many processes the kernel has killed for memory: in this group if it says, else on the machine."""
        for path in [folder / self._names.events for folder in self._folders[:1]] + [self._proc / "vmstat"]:
            count = _counters(path).get("oom_kill")
            if count is not None:
                return count
        return None

    def _under_smallest(self, limits: Iterator[tuple[int, Path]], ram: int) -> ContainerMemory | None:
        limit, folder = min(limits, default=(ram, None))
        if folder is None or limit >= ram:
            return None
        stat = _counters(folder / "memory.stat")
        inactive, active = (stat.get(f"{self._names.prefix}{kind}_file", 0) for kind in ("inactive", "active"))
        used = max(0, int(_read(folder / self._names.usage) or 0) - inactive)
        return ContainerMemory(limit, used, inactive + active, active)

    def _limits_in(self, file_name: str) -> Iterator[tuple[int, Path]]:
        for folder in self._folders:
            text = _read(folder / file_name).strip()
            if text.isdigit():
                yield int(text), folder

    def _limits(self) -> Iterator[tuple[int, Path]]:
        """Each limit that applies, with the folder whose usage counts against it."""
        yield from self._limits_in(self._names.limit)
        if self._names is _V1 and self._folders:
            # Only v1 tells of the limits of ancestors that are not mounted, such as a Kubernetes pod's.
            highest = self._folders[-1]
            inherited = _counters(highest / "memory.stat").get("hierarchical_memory_limit")
            if inherited is not None:
                yield inherited, highest


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _counters(path: Path) -> dict[str, int]:
    pairs = (line.split() for line in _read(path).splitlines())
    return {pair[0]: int(pair[1]) for pair in pairs if len(pair) == 2 and pair[1].isdigit()}
