"""`recompute: true`: blocks of a model drop their activations, and compute them again in the backward pass.

The autograd graph is the one that stock builds, so the gradients are the same to the bit if three things hold:

- A call that has a side effect is never repeated (`replayer`, with `state` and `loaders`).
- A block's first call is rehearsed at once. If that gives other activations, the call is undone and made as stock.
- Every activation that is made again has the checksum of the one that was dropped, or the step fails (`replay`).
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from .....guards.arguments import Arguments
from .....runtime import Patch, current, report_unprotected, when_on
from .....terms import Protection
from ..protocols import Layer
from .blocks import blocks_of, takes_plain_values
from .loaders import PATCHES
from .replayer import Block, Replayer

__all__ = ["PATCHES", "recompute_in"]

_patch = functools.partial(Patch, when=when_on("recompute"), guard=Protection.RECOMPUTE, in_model=True)


class _Blocks:
    def __init__(self) -> None:
        self.of_model: weakref.WeakKeyDictionary[Any, list[Block]] = weakref.WeakKeyDictionary()
        """Keeps each `Block` for as long as its model lives."""
        self.by_layer_id: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()
        self.patched_classes: set[type] = set()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.is_inside_block = False
        self.replayer = Replayer()


def recompute_in(model: Layer) -> None:
    """From now on this model's blocks are recomputed in training, wherever the `recompute` setting is on."""
    runtime, blocks = current(), blocks_of(model)
    if not blocks:
        report_unprotected(f"{type(model).__name__} has no block that can be recomputed, so recompute saves nothing.")
    known = runtime.state(_Blocks)
    known.of_model[model] = [known.by_layer_id.setdefault(id(layer), Block(layer)) for layer in blocks]
    runtime.patcher.install(PATCHES)
    for kind in {type(block) for block in blocks} - known.patched_classes:
        known.patched_classes.add(kind)
        patch = _patch(kind.__module__, f"{kind.__name__}.__call__", "...", _call, "recompute")
        runtime.patcher.install_on(kind, patch)


def _call(stock: Callable[..., Any], layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
    """Blocks may lie inside each other. The outermost one that can be replayed covers the rest."""
    import paddle

    thread = current().state(_ThreadState)

    def forward(*args: Any, **kwargs: Any) -> Any:
        thread.is_inside_block = True
        try:
            return stock(layer, *args, **kwargs)
        finally:
            thread.is_inside_block = False

    block = None if thread.is_inside_block else current().state(_Blocks).by_layer_id.get(id(layer))
    is_training = layer.training and paddle.is_grad_enabled()
    if block and not block.runs_as_stock and is_training and takes_plain_values(args, kwargs):
        return thread.replayer.run(block, forward, Arguments(args, kwargs))
    return stock(layer, *args, **kwargs)
