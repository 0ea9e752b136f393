"""Routes every call into Paddle's core through a tracer, for the length of a block.

Python reaches a tensor's values only through Paddle's compiled functions: its operators, and the methods of `Tensor`.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

from ..meter import ARITHMETIC
from .tracer import Tracer

__all__ = ["intercepting"]

_READS_NO_VALUES = {
    *("_is_initialized", "_is_dense_tensor_hold_allocation", "_inplace_version", "element_size", "get_strides"),
    *("is_contiguous", "is_dense", "is_dist", "is_selected_rows", "is_sparse", "is_sparse_coo", "is_sparse_csr"),
    *("contiguous", "stride"),  # a placeholder is contiguous already
}
_MAKE_AN_ALIAS = ("__init__", "data")  # an alias of a placeholder would never be filled
_Place = tuple[Any, str, Any, str]
"""An object, the name of its attribute, the function there, and the name by which the tracer knows that function."""


@contextmanager
def intercepting(tracer: Tracer, network: Any) -> Iterator[None]:
    """Other threads' calls pass through the tracer too. It leaves them alone, unless they are given a placeholder."""
    places = _places()
    places += _copies_of(places, network)
    try:
        for owner, attribute, stock, name in places:
            _put(owner, attribute, _routed(tracer, name, stock, is_method=isinstance(owner, type)))
        yield
    finally:
        tracer.close()  # something may have kept a routed function
        for owner, attribute, stock, _ in places:
            _put(owner, attribute, stock)


def _places() -> list[_Place]:
    import paddle
    from paddle import _C_ops, _legacy_C_ops

    places: list[_Place] = [(vars(paddle.nn.functional), "pad", paddle.nn.functional.pad, "functional.pad")]
    for module, prefix in ((_C_ops, ""), (_legacy_C_ops, "legacy."), (paddle.framework.core.eager, "eager.")):
        for name, value in vars(module).items():
            if isinstance(value, (BuiltinFunctionType, functools.partial)):
                places.append((vars(module), name, value, prefix + name))
    for name, value in vars(paddle.Tensor).items():
        is_compiled = isinstance(value, MethodDescriptorType) and name not in _READS_NO_VALUES
        if is_compiled or name in ARITHMETIC or name in _MAKE_AN_ALIAS:
            places.append((paddle.Tensor, name, value, f"Tensor.{name}"))
    return places


def _copies_of(places: list[_Place], network: Any) -> list[_Place]:
    """Where those functions are held under other names: after `from ... import`, or as a layer's activation."""
    names = {id(stock): name for _, _, stock, name in places}
    # Offloading wraps the operators in their own module. Their copies are still the bare ones.
    wrapped = [(stock, name) for _, _, stock, name in places if isinstance(stock, functools.partial)]
    names.update({id(getattr(stock, "__wrapped__", stock)): name for stock, name in wrapped})
    known = {id(owner) for owner, _, _, _ in places}
    modules = [module for module in list(sys.modules.values()) if type(module) is type(sys)]
    copies = []
    for namespace in map(vars, [*modules, *network.sublayers(include_self=True)]):
        if id(namespace) not in known and not names.keys().isdisjoint(map(id, list(namespace.values()))):
            known.add(id(namespace))
            copies += [
                (namespace, key, value, names[id(value)]) for key, value in namespace.items() if id(value) in names
            ]
    return copies


def _routed(tracer: Tracer, name: str, stock: Any, is_method: bool) -> Any:
    if name == "Tensor.data":
        read = functools.partial(tracer.call, name, stock.__get__)
        return property(read, functools.partial(tracer.call, "Tensor.set_data_", stock.__set__))
    if name == "Tensor.__init__":  # whose first argument is not a tensor yet
        return lambda new, /, *args, **kwargs: tracer.call(name, functools.partial(stock, new), *args, **kwargs)
    if not is_method:
        return functools.partial(tracer.call, name, stock)

    def method(*args: Any, **kwargs: Any) -> Any:
        return tracer.call(name, stock, *args, **kwargs)

    return method


def _put(owner: Any, attribute: str, value: Any) -> None:
    if isinstance(owner, dict):
        owner[attribute] = value
    else:
        setattr(owner, attribute, value)
