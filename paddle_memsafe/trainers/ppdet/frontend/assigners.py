"""Which label assigners a PaddleDetection config trains with, and how many anchors each matches against."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ....scan.config import Config
from ....scan.resize import Size
from ....scan.spec import Matching
from ..costs import ASSIGNERS, denoising_bytes

__all__ = ["matchings"]

_USUAL_STRIDES = (8, 16, 32)
_NAMED_AFTER_FUNCTION = {"RPNHead": "label_box", "MaxIoUAssigner": "label_box"}


def matchings(config: Config, batch: int) -> list[Matching]:
    found: dict[str, Matching] = {}
    for name, options, owner in _parts(config, {"name": config.get("architecture", str)}, {}, set()):
        if name in _NAMED_AFTER_FUNCTION:
            found["label_box"] = _label_box(options if name == "RPNHead" else owner)
        elif name == "HungarianMatcher":
            found[name] = _hungarian(_queries(config), batch)
        elif name in ASSIGNERS:
            found[name] = _on_a_grid(name, owner, 1 if name in ("SimOTAAssigner", "UniformAssigner") else batch)
        elif _number(options, "num_denoising", 0) > 0:
            found["denoising"] = _denoising(options, batch)
    return list(found.values())


def _parts(
    config: Config, value: Any, owner: Mapping[str, Any], seen: set[str]
) -> Iterator[tuple[str, Mapping[str, Any], Mapping[str, Any]]]:
    """The name and options of each part of the model, and the options of the part that holds it.

    A part is given as a class name whose options stand at the top of the config, or as a block with a `name`.
    """
    inline = value if isinstance(value, dict) else {"name": value}
    name = inline.get("name")
    if not isinstance(name, str) or name in seen:
        return
    block = config.values.get(name)
    options = {**(block if isinstance(block, dict) else {}), **inline}
    yield name, options, owner
    for key, part in options.items():
        if key != "name":
            yield from _parts(config, part, options, seen | {name})


def _number(options: Mapping[str, Any], key: str, default: int) -> int:
    value = options.get(key)
    return value if isinstance(value, int) and value >= 0 else default


def _strides(options: Mapping[str, Any], default: tuple[int, ...]) -> list[float]:
    given = next((options[key] for key in ("fpn_strides", "fpn_stride", "strides") if key in options), None)
    is_usable = isinstance(given, list) and all(isinstance(stride, (int, float)) and stride >= 1 for stride in given)
    return list(given if is_usable and given else default)


def _cells(shape: Size, strides: list[float]) -> int:
    return sum(math.ceil(shape[0] / stride) * math.ceil(shape[1] / stride) for stride in strides)


def _on_a_grid(name: str, head: Mapping[str, Any], batch: int) -> Matching:
    assigner, strides = ASSIGNERS[name], _strides(head, _USUAL_STRIDES)
    return Matching(
        f"label assignment in {name}",
        lambda boxes, shape: assigner.per_pair * batch * boxes * _cells(shape, strides),
        assigner.is_guarded,
    )


def _label_box(head: Mapping[str, Any]) -> Matching:
    """It takes one image at a time. Each cell has an anchor for each ratio and size."""
    generator = head.get("anchor_generator")
    options = generator if isinstance(generator, dict) else {}
    strides, ratios, sizes = _strides(options, (16,)), options.get("aspect_ratios"), options.get("anchor_sizes")
    first_level = sizes[0] if isinstance(sizes, list) and sizes and isinstance(sizes[0], list) else sizes
    per_cell = len(ratios) if isinstance(ratios, list) else 3
    per_cell *= len(first_level) if isinstance(first_level, list) else _number(options, "scales_per_octave", 5)
    per_pair = ASSIGNERS["label_box"].per_pair
    return Matching(
        "label assignment in label_box", lambda boxes, shape: per_pair * boxes * per_cell * _cells(shape, strides), True
    )


def _queries(config: Config) -> int:
    blocks = (block for block in config.values.values() if isinstance(block, dict) and "num_queries" in block)
    return max((_number(block, "num_queries", 0) for block in blocks), default=300)


def _hungarian(queries: int, batch: int) -> Matching:
    per_pair = ASSIGNERS["HungarianMatcher"].per_pair
    return Matching(
        "label assignment in HungarianMatcher", lambda boxes, shape: per_pair * queries * batch * batch * boxes, True
    )


def _denoising(transformer: Mapping[str, Any], batch: int) -> Matching:
    layers, queries = _number(transformer, "num_decoder_layers", 6), _number(transformer, "num_queries", 300)
    return Matching(
        "the attention among denoising queries",
        lambda boxes, shape: denoising_bytes(layers, batch, boxes, queries),
        is_guarded=False,
        recomputed=lambda boxes, shape: denoising_bytes(1, batch, boxes, queries),
    )
