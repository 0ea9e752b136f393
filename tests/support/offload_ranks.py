"""One of two ranks. It trains as stock on a large card, and then offloaded on what another process leaves of it.

Only rank 1 meets a large batch. The simulated card has no collective library, so gradients are summed on the host.
"""

import json
import os
from pathlib import Path

import paddle
from offload_jobs import train

import paddle_memsafe
from paddle_memsafe.probes.allocator import Allocator
from paddle_memsafe.sizes import GIB, MIB
from tests.support.simcard import driver

os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"  # the launcher chooses the library of the card
paddle.distributed.init_parallel_env()
rank = paddle.distributed.get_rank()
paddle.set_device(f"gpu:{rank}")
paddle.device.cuda.empty_cache = paddle.device.empty_cache  # as on one simulated card. That of two is very slow
batches = (1, 8 if rank else 1, 1)


def sum_gradients(model):
    """Batch norm's statistics are summed too, so that both ranks have the same state."""
    tensors = [weight if weight.stop_gradient else weight.grad for weight in model.parameters()]
    total = paddle.concat([tensor.flatten() for tensor in tensors]).cpu()
    paddle.distributed.all_reduce(total)
    values, start = total.numpy(), 0
    for tensor in tensors:
        tensor.set_value(values[start : start + tensor.size].reshape(tensor.shape))
        start += tensor.size


def fits():
    try:
        train(batches=batches)
    except (MemoryError, OSError):
        return False
    return True


found = {"stock": train(batches=batches, after_backward=sum_gradients)}
Allocator.find().release_cache()
driver.occupy(rank, GIB - 24 * MIB)
found["stock fits"] = fits()
paddle_memsafe.enable()
found["ours"] = train(batches=batches, after_backward=sum_gradients)
Path(f"rank{rank}.json").write_text(json.dumps(found))
