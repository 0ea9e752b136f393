"""`protect`: exact evaluation of large inputs, for any Paddle network."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

from ....errors import MemSafeError
from ....guards.arguments import leaves
from ....guards.oversize import Adjustment
from ....guards.policy import asks_for_inexact, exact_only
from ....log import log
from ....runtime import current, report_unprotected
from ....settings import Settings
from ....trainers.ppocr.costs import SERVER_DETECTOR
from ... import patch_frameworks
from .bands import is_compiled
from .networks import NetworkCall, intercept_evaluation

__all__ = ["protect"]

_Layer = TypeVar("_Layer")


def protect(layer: _Layer, **settings: Any) -> _Layer:
    """Return the same `paddle.nn.Layer`. In eval mode, an input that would not fit now runs through it in bands.

    The output is exact, or `BudgetError` is raised. An input that fits runs untouched. Inputs are
    `[batch, channels, height, width]` tensors, which may lie in lists or dicts. Keywords are settings, such as `budget`.

    >>> model = protect(model, budget="4GiB")
    >>> model.eval()
    >>> with paddle.no_grad():
    ...     logits = model(photo)
    """
    import paddle

    if not isinstance(layer, paddle.nn.Layer):
        raise MemSafeError(
            f"protect takes a paddle.nn.Layer, not {type(layer).__name__}; "
            "for PaddleOCR() or a PaddleX pipeline, call paddle_memsafe.enable() instead"
        )
    if asks_for_inexact(Settings.of(settings).oversize):
        raise MemSafeError(f"protect is always exact, so it cannot take oversize={settings['oversize']}")
    patch_frameworks()
    handler = functools.partial(_run_protected, settings)
    intercept_evaluation(layer, handler, lambda: _settings(settings).is_on("oversize"), replace_earlier=True)
    return layer


def _settings(keywords: Mapping[str, Any]) -> Settings:
    return current().layers.settings_with(keywords)


def _run_protected(keywords: Mapping[str, Any], call: NetworkCall) -> Any:
    import paddle

    if is_compiled(call.network):
        report_unprotected("protect cannot look into a static graph, so this model runs as it is.")
        return call.run()
    tensors = [value for value in leaves(call.arguments) if isinstance(value, paddle.Tensor)]
    if paddle.is_grad_enabled() and not all(tensor.stop_gradient for tensor in tensors):
        report_unprotected(
            "A protected model was given an input that needs gradients, so it runs as it is.",
            "Call it under paddle.no_grad(), unless you do need them.",
        )
        return call.run()
    settings = _settings(keywords)
    outcome = call.guarded(exact_only(settings.oversize), settings.budget, SERVER_DETECTOR)
    if outcome.adjustment is Adjustment.BANDED and current().notices.is_new("first input in bands"):
        log.info(f"a {call.size[1]}x{call.size[0]} input ran in bands, with the same output; later ones are not logged")
    return outcome.output
