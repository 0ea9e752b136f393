"""Reads and sets the calling thread's mode of automatic mixed precision, so that a call can be made later as it was."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

__all__ = ["AmpMode", "amp_mode", "in_amp_mode", "is_amp_on"]

_ATTRIBUTES = ("_amp_level", "_amp_dtype", "_use_promote")


class AmpMode(NamedTuple):
    attributes: dict[str, Any]
    operator_lists: Any


def is_amp_on() -> bool:
    return not str(_tracer()._amp_level).endswith("O0")


def amp_mode() -> AmpMode:
    tracer = _tracer()
    attributes = {name: getattr(tracer, name) for name in _ATTRIBUTES if hasattr(tracer, name)}
    return AmpMode(attributes, tracer._get_amp_op_list())


@contextmanager
def in_amp_mode(mode: AmpMode) -> Iterator[None]:
    before = amp_mode()
    _set(mode)
    try:
        yield
    finally:
        _set(before)


def _set(mode: AmpMode) -> None:
    tracer = _tracer()
    for name, value in mode.attributes.items():
        setattr(tracer, name, value)
    tracer._set_amp_op_list(*mode.operator_lists)


def _tracer() -> Any:
    import paddle

    return paddle.framework._dygraph_tracer()
