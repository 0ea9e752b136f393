"""The `oversize` setting for PaddleDetection, whose networks may also get an image at its native size."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from ...errors import BudgetError
from ...guards.arguments import Arguments
from ...guards.oversize import Outcome
from ...guards.policy import BudgetRole, budget_role, without_tiles
from ...guards.retry import attempt
from ...log import warn_once
from ...runtime import Patch, current, settings, when_on
from ...settings import Budget
from ...trainers.ppdet.costs import UNKNOWN_DETECTION
from ..frameworks.paddle.networks import NetworkCall, current_sample, intercept_evaluation, scaled_down
from ..frameworks.paddle.protocols import Layer
from ..shared.tally import Tally

__all__ = ["PATCHES", "guard_model", "log_tally"]

# The parts of an architecture whose memory follows the input's pixels. What comes after them works on proposals or
# boxes, whose number a blank image would not show.
_DENSE_PARTS = ("backbone", "neck", "head", "yolo_head", "fcos_head", "ttf_head", "rpn_head.rpn_feat")


class _Evaluation(threading.local):
    def __init__(self) -> None:
        self.tally = Tally()


class _DensePartsDone(Exception):
    pass


class _FailedLater(BaseException):
    """Carries an error past the guard. It came after the dense parts, as in pasting masks, so a retry cannot cure it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def guard_model(model: Layer) -> None:
    intercept_evaluation(model, _run_guarded, when_on("oversize"))


def log_tally() -> None:
    """Say which images were exact, if any did not run whole since the last call."""
    evaluation = current().state(_Evaluation)
    tally, evaluation.tally = evaluation.tally, Tally()
    if tally.has_events:
        tally.log("ppdet.engine")


def _run_guarded(call: NetworkCall) -> Any:
    inputs = call.arguments.args[0] if call.arguments.args else None
    if (
        not isinstance(inputs, Mapping) or getattr(inputs.get("image"), "shape", None) != call.image.shape
    ):  # as in a multi-scale test
        return call.run()
    tally = current().state(_Evaluation).tally
    tally.count_batch(call.image.shape[0])
    done = threading.Event()
    stock, run_small = functools.partial(_run_model, call, done), functools.partial(_run_dense_parts, call)
    try:
        guarded = replace(call, stock=stock, run_small=run_small, is_in_dense_parts=lambda: not done.is_set())
        outcome = _run_within_budget(guarded, inputs)
    except _FailedLater as later:
        error = later.error
    else:
        tally.add_adjustment(outcome.adjustment, current_sample())
        return outcome.output
    raise error


def _run_model(call: NetworkCall, dense_parts_done: threading.Event, /, *args: Any, **kwargs: Any) -> Any:
    dense_parts_done.clear()
    try:
        with _after_dense_parts(call.network, dense_parts_done.set):
            return call.stock(*args, **kwargs)
    except Exception as error:
        if dense_parts_done.is_set():
            raise _FailedLater(error) from None
        raise


def _run_within_budget(call: NetworkCall, inputs: Mapping[str, Any]) -> Outcome[Any]:
    """A budget may have been chosen for the masks alone. So only a real lack of memory caps or refuses an image."""
    mode, budget = without_tiles(settings().oversize), settings().budget
    can_scale = "im_shape" in inputs and "scale_factor" in inputs
    run_scaled = functools.partial(_run_scaled, call, inputs) if can_scale else None
    if budget_role(mode) is BudgetRole.BINDING:
        return call.guarded(mode, budget, UNKNOWN_DETECTION, run_scaled=run_scaled)
    if budget_role(mode) is BudgetRole.PREFERRED and budget != Budget():
        with suppress(BudgetError):
            if success := attempt(lambda: call.guarded(mode, budget, UNKNOWN_DETECTION)):
                return success.result
        warn_once("the network does not fit memsafe.budget even in bands, so it may use whatever memory is free")
    return call.guarded(mode, Budget(), UNKNOWN_DETECTION, run_scaled=run_scaled)


def _run_scaled(call: NetworkCall, inputs: Mapping[str, Any], size: tuple[int, int]) -> Any:
    """`im_shape` and `scale_factor` are `[batch, 2]`, height first. Scaling both maps boxes back to the original."""
    import paddle

    scale = paddle.to_tensor([size[0] / call.size[0], size[1] / call.size[1]], "float32")
    scaled = {key: inputs[key] * scale for key in ("im_shape", "scale_factor")}
    return call.stock({**inputs, **scaled, "image": scaled_down(call.image, size)})


def _run_dense_parts(call: NetworkCall, arguments: Arguments) -> None:
    """Run the model on a small blank image as far as its last dense part. `im_shape` is made to match that image."""
    import paddle

    inputs = arguments.args[0]
    batch, _, *size = inputs["image"].shape
    inputs.update(im_shape=paddle.to_tensor([size] * batch, "float32"), scale_factor=paddle.ones([batch, 2]))

    def stop() -> None:
        raise _DensePartsDone

    with suppress(_DensePartsDone), _after_dense_parts(call.network, stop):
        arguments.apply(call.stock)


@contextmanager
def _after_dense_parts(model: Layer, action: Callable[[], None]) -> Iterator[None]:
    """Inside this block, `action` is called once this thread has run every dense part of the model."""
    import paddle

    parts = [_part_of(model, name) for name in _DENSE_PARTS]
    waiting, thread = {id(part): part for part in parts if isinstance(part, paddle.nn.Layer)}, threading.get_ident()

    def on_return(layer: Layer, *inputs_and_outputs: Any) -> None:
        if threading.get_ident() == thread and waiting.pop(id(layer), None) is not None and not waiting:
            action()

    with ExitStack() as cleanup:
        for part in list(waiting.values()):
            cleanup.callback(part.register_forward_post_hook(on_return).remove)
        yield


def _part_of(model: object, path: str) -> Any:
    """The attribute at a dotted path, or None."""
    for name in path.split("."):
        model = getattr(model, name, None)
    return model


def _eval_with_loader(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = stock(*args, **kwargs)
    log_tally()
    return result


PATCHES = [
    Patch(
        "ppdet.engine.trainer",
        "Trainer._eval_with_loader",
        "self ...",
        _eval_with_loader,
        "the count of exact images after each validation",
    )
]
