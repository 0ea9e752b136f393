"""Names an assigner that no guard covers, when it first meets an image with many boxes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ....pricing import MANY_BOXES
from ....runtime import Patch, report_unprotected, when_on
from .chunking import arguments_of

__all__ = ["PATCHES"]

_TARGETS = {
    "assigners.fcosr_assigner": "FCOSRAssigner.forward",
    "assigners.rotated_task_aligned_assigner": "RotatedTaskAlignedAssigner.forward",
    "assigners.simota_assigner": "SimOTAAssigner.__call__",
    "assigners.task_aligned_assigner_cr": "TaskAlignedAssigner_CR.forward",
    "assigners.uniform_assigner": "UniformAssigner.forward",
    "proposal_generator.target": "libra_label_box",
    "proposal_generator.target_layer": "RBoxAssigner.__call__",
}


def _watch_boxes(name: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    arguments = vars(arguments_of(stock, *args, **kwargs))
    shape: Any = getattr(arguments.get("gt_bboxes", arguments.get("gt_boxes")), "shape", ())
    if len(shape) > 1 and shape[-2] >= MANY_BOXES:
        report_unprotected(
            f"{name} has met an image with {MANY_BOXES} boxes or more. Its memory grows with boxes x anchors, and no "
            "guard covers it.",
            "To learn whether the most crowded batch fits, put dry-run in place of run.",
        )
    return stock(*args, **kwargs)


PATCHES = [
    Patch(
        f"ppdet.modeling.{module}",
        target,
        "...",
        functools.partial(_watch_boxes, target.partition(".")[0]),
        "nothing",
        when_on("targets"),
        optional=True,
        in_model=True,
    )
    for module, target in _TARGETS.items()
]
