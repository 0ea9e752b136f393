"""Lets the toolkit run a network on made-up inputs without leaving a trace in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .protocols import Layer

__all__ = ["experimenting", "random_state", "restoring_attributes_on_error", "set_random_state"]


@contextmanager
def experimenting(network: Layer) -> Iterator[None]:
    """After this block, Paddle's random state and the layers' attributes are as they were before it.

    A layer may keep something from its first call, such as anchors for that input's size. The lists and dicts that a
    layer holds are restored too, but not what lies deeper. The network must be in eval mode, so that its statistics
    stay as they are.
    """
    restore_attributes, state = _saved_attributes(network), random_state()
    try:
        yield
    finally:
        set_random_state(state)
        restore_attributes()


def random_state() -> Any:
    """That of the device and of the CPU, since a model on a GPU may draw on the CPU too."""
    import paddle

    # Paddle 2.6's `set_rng_state` fails if it is given a device.
    return paddle.get_rng_state(), paddle.framework.core.default_cpu_generator().get_state()


def set_random_state(state: Any) -> None:
    import paddle

    on_device, on_cpu = state
    paddle.set_rng_state(on_device)
    paddle.framework.core.default_cpu_generator().set_state(on_cpu)


@contextmanager
def restoring_attributes_on_error(network: Layer) -> Iterator[None]:
    """If the block raises, the layers' attributes are put back, so that no layer keeps what a failed call stored."""
    restore_attributes = _saved_attributes(network)
    try:
        yield
    except BaseException:
        restore_attributes()
        raise


def _saved_attributes(network: Layer) -> Callable[[], None]:
    containers = [container for layer in network.sublayers(include_self=True) for container in _containers(layer)]
    saved = [(container, container.copy()) for container in containers]

    def restore() -> None:
        for container, contents in saved:
            if list(map(id, _values(container))) != list(map(id, _values(contents))):
                _restore(container, contents)

    return restore


def _containers(layer: Layer) -> list[Any]:
    attributes = vars(layer)
    return [attributes, *(value for value in attributes.values() if isinstance(value, (list, dict)))]


def _values(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _restore(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
        return
    container.update(contents)
    for key in container.keys() - contents.keys():
        del container[key]
