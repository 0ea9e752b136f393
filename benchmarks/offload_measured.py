"""`offload_measured.py SCRIPT ARG...` runs a training for `offload.py`, and prints its weights and its peaks.

It ends after STEPS steps. MOVE_EVERYTHING sends every saved activation to the host. ALTERNATE switches offloading on and
off every few steps, and compares their processor times.
"""

import hashlib
import json
import os
import runpy
import sys
import time

import numpy as np
import paddle

import paddle_memsafe
from paddle_memsafe.integrations.frameworks.paddle import offload
from paddle_memsafe.integrations.frameworks.paddle.aliases import alias

BLOCK = 3
core = paddle.framework.core
found = {"steps": 0, "moved": 0, "host": 0}
moved_by_peer, times = [], []


def to_host(tensor):
    if tensor.persistable:
        return alias(tensor)
    moved_by_peer.append(tensor.size * tensor.element_size())
    return tensor.detach().cpu()


def to_card(tensor):
    return tensor._copy_to(paddle.framework._current_expected_place(), True)


def backward(loss, *args, stock=paddle.Tensor.backward, **kwargs):
    """The host holds the most as the backward pass begins."""
    before = core.host_memory_stat_current_value("Allocated", 0)
    stock(loss, *args, **kwargs)
    found["host"] = max(found["host"], before - core.host_memory_stat_current_value("Allocated", 0))
    found["moved"] = max(found["moved"], offload.last_step().moved, sum(moved_by_peer))
    moved_by_peer.clear()


def counted(stock):
    """A step ends by clearing the gradients, of its optimizer or, in `Model.fit`, of its network."""

    def clear(owner, *args, **kwargs):
        stock(owner, *args, **kwargs)
        found["steps"] += 1
        times.append(time.process_time())
        if "ALTERNATE" in os.environ and found["steps"] % BLOCK == 1:
            paddle_memsafe.enable(offload="auto" if found["steps"] // BLOCK % 2 else "off")
        if found["steps"] == int(os.environ.get("STEPS", 20)):
            finish(owner.parameters() if isinstance(owner, paddle.nn.Layer) else owner._parameter_list)

    return clear


def finish(parameters):
    weights = np.concatenate([each.numpy().ravel() for each in parameters])
    assert np.isfinite(weights).all()
    found["weights"] = hashlib.sha256(weights).hexdigest()
    found.update({kind.lower(): core.device_memory_stat_peak_value(kind, 0) for kind in ("Allocated", "Reserved")})
    if "ALTERNATE" in os.environ:
        off, on = np.diff(times).reshape(-1, 2, BLOCK)[..., 1:].transpose(1, 0, 2)  # without the steps that switch
        found["time"] = float(np.median(on / off))
    print("RESULT", json.dumps(found), flush=True)
    os._exit(0)


if __name__ == "__main__":
    paddle.Tensor.backward = backward
    paddle.optimizer.Optimizer.clear_grad = counted(paddle.optimizer.Optimizer.clear_grad)
    paddle.nn.Layer.clear_gradients = counted(paddle.nn.Layer.clear_gradients)
    if "MOVE_EVERYTHING" in os.environ:
        paddle.autograd.saved_tensors_hooks(to_host, to_card).__enter__()
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
