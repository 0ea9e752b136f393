"""`gpu_workloads.py FRAMEWORK DEVICE NAME` runs one small job for `gpu_check.py`, and prints its figures as JSON."""

import hashlib
import importlib
import json
import sys
import time

import numpy as np

import paddle_memsafe
from paddle_memsafe.probes.allocator import Allocator
from paddle_memsafe.probes.nvml import NvmlDevice
from paddle_memsafe.probes.torch_allocator import TorchAllocator
from paddle_memsafe.sizes import GIB, MIB

FRAMEWORK, DEVICE, NAME = sys.argv[1:]
paddle_memsafe.enable()  # before Paddle is imported, which Paddle 2.6 needs
framework = importlib.import_module(FRAMEWORK)
IS_TORCH = FRAMEWORK == "torch"
LIMIT = 2 * GIB
"""`gpu_check.py` gives Paddle the same, as a flag."""


def floats(size):
    """A tensor of `size` bytes on the device."""
    return framework.ones([size // 4], **({"device": "cuda" if DEVICE == "gpu" else "cpu"} if IS_TORCH else {}))


def describe():
    if DEVICE == "cpu":
        return {"version": framework.__version__, "card": "no GPU"}
    cuda = framework.cuda if IS_TORCH else framework.device.cuda
    return {"version": framework.__version__, "card": cuda.get_device_name(0)}


def allocator():
    """How far the framework's count and the driver's rise for 1 GiB."""
    held = [floats(MIB)]
    counter, card = TorchAllocator.find() if IS_TORCH else Allocator(framework), NvmlDevice.find()
    readings = []
    for _ in range(2):
        readings.append([counter.sizes()["gpu"], counter.sizes()["gpu_reserved"], card.read().used])
        held.append(floats(GIB))
    return np.subtract(readings[1], readings[0]).tolist()


class RoiHead:
    """Keeps one number a step. With gradients on, each keeps 3.6 MB that no backward pass frees."""

    def __init__(self):
        self.weights, self.statistics = floats(3_600_000), []
        setattr(self.weights, *(("requires_grad", True) if IS_TORCH else ("stop_gradient", False)))

    def get_targets(self):
        self.statistics.append(self.weights.exp().mean())


def limit_torch():
    if IS_TORCH and DEVICE == "gpu":
        framework.cuda.set_per_process_memory_fraction(LIMIT / framework.cuda.get_device_properties(0).total_memory)


def leak():
    """Runs until memory runs out, or for 1,000 steps."""
    limit_torch()
    head = RoiHead()
    with paddle_memsafe.watch() as run:
        for _ in range(1000):
            run.step()
            head.get_targets()


def too_large():
    limit_torch()
    with paddle_memsafe.watch() as run:
        run.step(shape=(64, 3, 800, 1333))
        floats(2 * LIMIT)


def paste():
    """Mask pixels that differ from stock's paste on the device, and how many are set."""
    from ppdet.modeling.post_process import paste_mask

    from paddle_memsafe.masks.stack import decode_rle
    from tests.support.blobs import blob_masks, log_uniform_boxes

    rng, size = np.random.default_rng(0), (480, 640)
    masks, boxes = map(framework.to_tensor, (blob_masks(rng, 10), log_uniform_boxes(rng, 10, size)))
    stock = paste_mask(masks.unsqueeze(1), boxes, *size).numpy() >= 0.5
    ours = np.array([decode_rle(rle) for rle in paddle_memsafe.paste_masks_rle(masks, boxes, size)], bool)
    return [int((ours != stock).sum()), int(stock.sum())]


def bands():
    """The largest difference from the whole run, as a share of the output's range."""
    nn = framework.nn
    model = nn.Sequential(nn.Conv2D(3, 128, 3, padding=1), nn.ReLU(), nn.Conv2D(128, 1, 1))
    model.eval()
    image = framework.rand([1, 3, 2048, 384])
    with framework.no_grad():
        whole = model(image).numpy()
        banded = paddle_memsafe.protect(model, oversize="band", budget="400MiB")(image).numpy()
    return float(np.abs(banded - whole).max() / np.ptp(whole))


def training():
    """Three steps whose activations take 512 MiB. Its operators give the same bits in every run."""
    from paddle_memsafe.integrations.frameworks.paddle.offload import last_step

    framework.seed(0)
    nn, seconds = framework.nn, []
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(32)))
    optimizer = framework.optimizer.SGD(0.01, parameters=model.parameters())
    for _ in range(3):
        began = time.perf_counter()
        model(framework.rand([1 << 16, 64])).mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        weights = b"".join(each.numpy().tobytes() for each in model.parameters())  # which waits for the card
        seconds.append(time.perf_counter() - began)
    return {"weights": hashlib.sha256(weights).hexdigest(), "seconds": min(seconds), "moved": last_step().moved}


if __name__ == "__main__":
    if not IS_TORCH:
        framework.set_device(DEVICE)
    print("RESULT", json.dumps(globals()[NAME]()))
