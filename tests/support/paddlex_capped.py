"""A script. Runs PaddleX's models freely, then under a cap as stock, and then under that cap with the toolkit."""

import gc
import json
import resource
from contextlib import contextmanager

import numpy as np
import psutil

import paddle_memsafe
from paddle_memsafe.probes.heap import map_large_blocks, trim_heap
from paddle_memsafe.runtime.service import service
from tests.support import deployed


@contextmanager
def capped(mebibytes):
    gc.collect()  # or an earlier model could be freed under the cap, and so raise it
    trim_heap()
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + mebibytes * 2**20, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def compare(load, argument, mebibytes):
    """Each run has a model of its own, because a predictor keeps its memory."""
    expected = load()(argument)
    stock = load()
    try:
        with capped(mebibytes):
            stock(argument)
        has_failed = False
    except MemoryError:
        has_failed = True
    del stock
    ours = load()
    paddle_memsafe.enable()
    with capped(mebibytes), service().call():
        found = ours(argument)
    adjustments = paddle_memsafe.last_call().adjustments
    paddle_memsafe.disable()
    assert [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in expected]
    errors = [float(np.abs(one - other).max() / np.abs(other).max()) for one, other in zip(found, expected)]
    return {"stock_fails": has_failed, "adjustments": adjustments, "error": max(errors)}


if __name__ == "__main__":
    map_large_blocks()  # or what an earlier run freed would stay in the heap, and raise the cap
    deployed.prepare_paddlex()
    from tests.support import paddlex_models as models

    uvdoc, layout = models.uvdoc("uvdoc"), models.layout("layout")
    results = {  # each cap lies midway between our need and stock's
        "UVDoc": compare(lambda: models.runner("UVDoc", uvdoc), [models.noise(1, 3, 2400, 1700)], 415),
        "layout": compare(lambda: models.runner("RT-DETR-L", layout), models.layout_inputs(18), 110),
        "vision": compare(models.vision_encoder, 56, 150),
    }
    print("RESULT", json.dumps(results))
