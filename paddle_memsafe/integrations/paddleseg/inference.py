"""The `oversize` setting for PaddleSeg, which evaluates whole images. The result is exact, or `BudgetError` is raised."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ...errors import BudgetError
from ...guards.arguments import Arguments
from ...guards.bands import BandsDoNotFit
from ...guards.oversize import Outcome
from ...guards.policy import exact_only
from ...runtime import Patch, report_unprotected, settings, when_on
from ...terms import Protection, Refusal
from ...trainers.ppocr.costs import SERVER_DETECTOR
from ..frameworks.paddle.bands import before_resizing
from ..frameworks.paddle.networks import NetworkCall, current_sample, intercept_evaluation
from ..shared.comparing import agrees_with_stock
from .callers import caller_ignores_logits
from .classes import Inference, Logits, agrees_on_a_small_image, argmax_of, classes_of
from .prices import priced_as, require_room_for_logits
from .run import arguments_of, seg_run

__all__ = ["PATCHES"]


def _inference(stock: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> Any:
    import paddle

    if not isinstance(model, paddle.nn.Layer) or model.training or paddle.is_grad_enabled():
        return stock(model, *args, **kwargs)
    intercept_evaluation(model, _run_network_alone, when_on("oversize"))
    call = Inference(stock, arguments_of(stock, (model, *args), kwargs))
    if call.arguments["trans_info"] is None:  # one of the calls that `aug_inference` makes
        return call.run()
    seg_run().tally.count_batch(call.arguments["im"].shape[0])
    if _needs_only_classes(call):
        return _classes_within_budget(call), None
    require_room_for_logits(call)
    return call.run()


def _needs_only_classes(call: Inference) -> bool:
    """If not, the logits of all classes are made at full size, and only the network is guarded."""
    if call.is_channels_last or call.arguments.get("use_multilabel") or not caller_ignores_logits():
        return False
    name = type(call.arguments["model"]).__name__
    if agrees_with_stock((name, call.options), functools.partial(agrees_on_a_small_image, call)):
        return True
    report_unprotected(
        f"PaddleSeg's {call.stock.__name__} does not treat each class of {name} alone, as the guard expects. "
        "Unprotected: the logits at the image's full size."
    )
    return False


def _run_network_alone(call: NetworkCall) -> Any:
    return _exactly(call, is_in_windows=False).output


def _classes_within_budget(call: Inference) -> Any:
    """The guard sees the network and the steps after it as one call."""
    is_in_windows = bool(call.arguments["is_slide"])
    image, least_pixels = priced_as(call)

    def run_small(arguments: Arguments) -> object:
        (blank,) = arguments.args
        return call.run(im=blank, trans_info=[("resize", blank.shape[2:])] * len(call.resized_to))

    whole = NetworkCall(
        call.arguments["model"],
        lambda _: call.run()[0],
        Arguments((image,), {}),
        image,
        run_small=run_small,
        in_parts=functools.partial(_classes_in_parts, call),
        least_pixels=least_pixels,
        variant=(call.options, len(call.resized_to)),
    )
    return _exactly(whole, is_in_windows).output


def _exactly(call: NetworkCall, is_in_windows: bool) -> Outcome[Any]:
    try:
        outcome = call.guarded(exact_only(settings().oversize), settings().budget, SERVER_DETECTOR)
    except BudgetError as error:
        if error.refusal is Refusal.NOTHING_FITS:
            remedy = "Smaller windows (--crop_size)" if is_in_windows else "Sliding windows (--is_slide)"
            error.args = (f"{error}. {remedy} need less memory, but give another result",)
        raise
    seg_run().tally.add_adjustment(outcome.adjustment, current_sample())
    return outcome


def _classes_in_parts(call: Inference, room: int) -> Any:
    model, working = call.arguments["model"], call.working_bytes
    # Stock's maps of one class exist while the network runs again, for another window or scale.
    held = working if call.is_augmented or call.arguments["is_slide"] else 0
    outputs_bytes = 0

    def run_network(image: Any) -> Logits:
        nonlocal outputs_bytes
        enlargings: list[Callable[[Any], Any]] = []
        smallest = functools.partial(_smallest_output, model, call.only_crops, enlargings)
        try:
            values = NetworkCall(model, smallest, Arguments((image,), {}), image).run_in_bands(
                room - held - outputs_bytes
            )
        except BandsDoNotFit as error:
            raise BandsDoNotFit(error.needed and error.needed + held + outputs_bytes) from None
        logits = Logits(values, enlargings[0]) if enlargings else Logits(values, are_classes=call.only_crops)
        outputs_bytes += logits.bytes
        if not logits.are_classes and outputs_bytes + working > room:
            raise BandsDoNotFit(outputs_bytes + working)
        return logits

    if room <= held:
        raise BandsDoNotFit(held + 1)
    return classes_of(call, run_network)


def _smallest_output(model: Any, only_crops: bool, enlargings: list[Callable[[Any], Any]], image: Any) -> Any:
    """Runs in bands. It returns the model's logits before their last resizing, or their classes, or else the logits."""
    outputs = model(image)
    if not isinstance(outputs, Sequence):
        raise TypeError(f"a PaddleSeg model must return a list of logits, and not {type(outputs).__name__}")
    if earlier := before_resizing(outputs[0]):
        enlargings.append(earlier[1])
        return earlier[0]
    return argmax_of(outputs[0]) if only_crops else outputs[0]


_patch = functools.partial(
    Patch,
    "paddleseg.core.infer",
    parameters="model im trans_info ...",
    wrapper=_inference,
    protects="large images",
    when=when_on("oversize"),
    uses="paddle reverse_transform",
    guard=Protection.LARGE_INPUTS,
)
PATCHES = [_patch("inference"), _patch("aug_inference")]
