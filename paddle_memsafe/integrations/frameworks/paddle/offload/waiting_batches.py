"""Has a loader's next batches wait on the host, as they do for a GPU.

For a plug-in device, Paddle copies them to the card from a thread, at any moment of the step. They then settle in
large idle chunks of its allocator, and keep those reserved for three steps.
"""

from __future__ import annotations

from typing import Any

from .....guards.arguments import leaves, with_leaves

__all__ = ["keep_on_host", "to_card"]


def keep_on_host(iterator: Any) -> None:
    """For a loader's iterator that has not started its reader yet."""
    import paddle

    place, *others = iterator._places
    if iterator._use_buffer_reader and not others and paddle.in_dynamic_mode() and _is_plug_in(place):
        iterator._use_buffer_reader, iterator._memsafe_card = False, place


def to_card(iterator: Any, batch: Any) -> Any:
    """The batch as stock would have handed it out."""
    import paddle

    place = getattr(iterator, "_memsafe_card", None)
    if place is None:
        return batch
    values = [each._copy_to(place, True) if isinstance(each, paddle.Tensor) else each for each in leaves(batch)]
    return with_leaves(batch, values)


def _is_plug_in(place: Any) -> bool:
    import paddle

    general = paddle.framework.core.Place()
    general.set_place(place)
    return bool(general.is_custom_place())
