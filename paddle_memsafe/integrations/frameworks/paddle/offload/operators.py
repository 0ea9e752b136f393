"""Wraps Paddle's operators, so that one that finds the card full can run again after activations have been moved.

What an operator will allocate cannot always be foreseen: label assignment on a crowded image takes far more than any
activation. A second run is exact only for an operator that changes nothing but its result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import BuiltinFunctionType
from typing import Any

from .....runtime.rewiring import temporary_attr
from ..meter import ARITHMETIC

__all__ = ["wrap_operators"]

_PURE = frozenset(
    """abs add add_n argmax argmin argsort assign bce_loss bicubic_interp bilinear_interp bitwise_and bitwise_not
    bitwise_or bmm cast clip concat conv2d conv2d_transpose conv3d cross_entropy_with_softmax cumsum deformable_conv
    depthwise_conv2d depthwise_conv2d_transpose divide einsum elementwise_pow embedding empty equal exp expand expand_as
    flatten flip full full_like gather gather_nd gelu greater_equal greater_than grid_sample group_norm hardsigmoid
    hardswish index_sample index_select instance_norm layer_norm leaky_relu less_equal less_than linear_v2 log
    log_softmax logical_and logical_not logical_or masked_select matmul max maximum mean min minimum mish multiply
    nearest_interp nonzero not_equal one_hot ones ones_like p_norm pad pad3d pixel_shuffle pool2d pow prelu prod relu
    relu6 reshape roi_align roll scale scatter sigmoid sigmoid_cross_entropy_with_logits silu slice softmax softplus
    split split_with_num sqrt square squeeze stack strided_slice subtract sum swish take_along_axis tanh tile topk
    transpose unbind unfold unsqueeze where zeros zeros_like""".split()  # noqa: SIM905
)
_METHODS = [*ARITHMETIC, "__lt__", "__le__", "__gt__", "__ge__", "__matmul__", "__pow__"]
_TRIES = 2

OnError = Callable[[Exception, bool, bool], bool]
"""Is given the error, whether the operator may run again, and whether that would be the last try. True means: do so."""


def wrap_operators(on_error: OnError, undo: ExitStack) -> None:
    import paddle

    def run(stock: Callable[..., Any], is_pure: bool, /, *args: Any, **kwargs: Any) -> Any:
        tries = 0
        while True:
            try:
                return stock(*args, **kwargs)
            except (MemoryError, OSError, RuntimeError) as error:
                tries += 1
                if not on_error(error, is_pure and tries <= _TRIES, tries == _TRIES):
                    raise

    def method(stock: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: run(stock, True, *args)

    for name, stock in list(vars(paddle._C_ops).items()):
        if isinstance(stock, BuiltinFunctionType):
            wrapped = functools.update_wrapper(functools.partial(run, stock, name in _PURE), stock)
            undo.enter_context(temporary_attr(paddle._C_ops, name, wrapped))
    for name in _METHODS:
        undo.callback(setattr, paddle.Tensor, name, getattr(paddle.Tensor, name))
        setattr(paddle.Tensor, name, method(getattr(paddle.Tensor, name)))
