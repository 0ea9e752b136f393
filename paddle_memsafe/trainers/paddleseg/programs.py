"""What `diagnose` knows of PaddleSeg."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from typing import Any

from ...terms import Phase, Protection
from ...words import NO_CONFIG
from ..cases import Case, choices, offer
from ..programs import BatchKey, LogSigns, Program, Programs

__all__ = ["PROGRAMS", "noted_config"]

_USUAL_WINDOW, _SMALLEST_WINDOW = 512, 128
_IN_WINDOWS = "Evaluate in sliding windows, which changes the result a little"
_SCALE_DOWN = "Scale the images down, with a Resize in the config's val_dataset.transforms, or free some memory."
_MAY_REPLACE = "That replaces the config's test_config block. If it has one, add the three keys there instead."


def noted_config(config: Mapping[str, Any]) -> dict[str, str]:
    """What the fix of sliding windows needs to know of a live process's config, for `announce_trainer`."""
    test_config = config.get("test_config") or {}
    noted = {"test_config": " ".join(test_config)}
    if test_config.get("is_slide") and test_config.get("crop_size"):
        noted.update(is_slide="true", crop_size=str(min(test_config["crop_size"])))
    return noted


def _batch(case: Case) -> BatchKey:
    """`--opts` is applied after `--batch_size`, and so wins."""
    return BatchKey("batch_size" if "batch_size" in case.command.options() else "--batch_size")


def _smaller_input(case: Case) -> str:
    """The exact way comes first, unless it has been tried."""
    settings = case.settings or {}
    was_guarded = settings.get("enable") != "false" and settings.get("oversize", "off") not in ("off", "error")
    guard = None if was_guarded else case.command.with_guard(Protection.LARGE_INPUTS)
    side = _smaller_window(case)
    return choices(
        offer("Evaluate large images in bands, with the same result", guard),
        (side and offer(_IN_WINDOWS, _with_windows(case, side))) or _SCALE_DOWN,
        case.command.list_largest(),
    )


def _smaller_window(case: Case) -> int | None:
    """The side of a window that takes less than what failed. None where windows cannot help."""
    trace, window = case.trace, _window_in_use(case)
    # The windows' logits are put together at full size, so only the network itself takes less.
    is_after_network = trace.has(file=r"paddleseg/utils/metrics\.py") or trace.has(function="reverse_transform")
    is_joining = trace.has(function="slide_inference") and not trace.has(function="forward")
    if is_after_network or (is_joining and case.shortage.refusal is None):
        return None
    sides = [side for side in (window, max(case.shape[-2:]) if case.shape else None) if side]
    side = min([_USUAL_WINDOW, *(side // 64 * 32 for side in sides)])
    return side if side >= _SMALLEST_WINDOW else None


def _window_in_use(case: Case) -> int | None:
    """Flags win over `--opts`, and those over the config."""
    options = case.command.options()
    block = _block_in(options)
    is_sliding = options.get("test_config.is_slide", block.get("is_slide", case.config.get("is_slide")))
    crop = options.get("test_config.crop_size", block.get("crop_size", case.config.get("crop_size")))
    if "--is_slide" in case.words:
        is_sliding, crop = True, case.command.value_of("--crop_size")
    side = re.search("[0-9]{1,9}", str(crop))
    if side and str(is_sliding).lower() == "true":
        return int(side[0])
    return _USUAL_WINDOW if case.trace.has(function="slide_inference") else None


def _block_in(options: Mapping[str, str]) -> dict[str, Any]:
    """The `test_config` that the command gives whole."""
    try:
        return dict(ast.literal_eval(options.get("test_config", "{}")))
    except (ValueError, SyntaxError, TypeError):
        return {}


def _with_windows(case: Case, side: int) -> str | None:
    stride = side // 2
    block = f"test_config: {{is_slide: true, crop_size: [{side}, {side}], stride: [{stride}, {stride}]}}"
    if case.is_launched or case.trace.has(file="paddlex/repo_manager/"):
        return _through_paddlex(case, block)
    script = _script(case)
    if script in ("val", "predict"):
        flags = {"--is_slide": "", "--crop_size": f"{side} {side}", "--stride": f"{stride} {stride}"}
        return case.command.with_flags(flags)
    if script == "train":
        return _through_options(case, {"is_slide": True, "crop_size": [side, side], "stride": [stride, stride]})
    keywords = f"is_slide=True, crop_size=({side}, {side}), stride=({stride}, {stride})"
    return f"give {keywords} to evaluate() or predict(), or add to the config {block}"


def _script(case: Case) -> str | None:
    """Which of PaddleSeg's tools was run. None for a script of the user's own, which may take other flags."""
    if case.words:
        has_config = case.command.value_of("--config") is not None
        files = [word for word in case.words if word.endswith(".py")] if has_config else []
    else:
        files = [frame.file for frame in case.trace.frames if "tools/" in frame.file]
    tool = re.search(r"(?:^|[/\\])(train|val|predict)\.py$", files[0]) if files else None
    return tool[1] if tool else None


def _through_options(case: Case, values: Mapping[str, object]) -> str | None:
    """`train.py` has no flag for windows, and `--opts` refuses a key inside a block that the config lacks."""
    options = case.command.options()
    # This flag makes a block too, but only after `--opts` has been read.
    keys = set(case.config.get("test_config", "").split()) - {
        "use_multilabel" if "--use_multilabel" in case.words else ""
    }
    has_block = keys or any(key.startswith("test_config.") for key in options)
    if has_block and "test_config" not in options:
        return case.command.with_options({f"test_config.{key}": _literal(case, value) for key, value in values.items()})
    line = case.command.with_options({"test_config": _literal(case, {**_block_in(options), **values})})
    is_known = "test_config" in case.config or "test_config" in options
    return line and choices(line, None if is_known else _MAY_REPLACE)


def _literal(case: Case, value: object) -> str:
    """With the kind of quotes that the shell does not use round the whole word."""
    text = repr(value).replace(", ", ",").replace(": ", ":")
    return text if case.shell.is_on_windows else text.replace("'", '"')


def _through_paddlex(case: Case, block: str) -> str:
    """PaddleX passes no flag and no option on, but it takes a whole config of PaddleSeg's."""
    is_training = "Global.mode=train" in case.words or case.trace.has(function="train") or case.phase == Phase.TRAIN
    option = f"{'Train' if is_training else 'Evaluate'}.basic_config_path=COPY"
    rerun = case.command.with_words("-o", option) if case.is_launched else f"your PaddleX command with -o {option}"
    return f"make a COPY of the config.yaml in the output folder, add {block} to it, and run: {rerun}"


_TRAINER = Program(
    "PaddleSeg",
    signs=r"paddleseg/|PaddleSeg[^/\s]{0,80}/(tools/)?(train|val|predict)\.py|\[TRAIN\] epoch: |(?m:^)val_dataset:",
    is_guarded=True,
    has_last_resort=False,
    config_words=("--config", NO_CONFIG),
    needed_words={
        "val": ("--model_path", "WEIGHTS"),
        "predict": ("--model_path", "WEIGHTS", "--image_path", "IMAGES"),
    },
    option_flags=("--opts",),
    batch=_batch,
    worker_key="--num_workers",
    has_workers_by_default=False,
    amp=("--precision", "fp16"),
    smaller_input=_smaller_input,
)
_LOG = LogSigns(
    evaluating=("Start evaluating",),
    evaluated=(r"\[EVAL\] #Images",),
    started=("-Config Information-",),
    config={
        "batch_size": r"(?m:^)batch_size: ([0-9]{1,9})",
        "test_config": r"\n(test_config):\r?\n",
        "is_slide": r"\n  is_slide: (true|false)",
        "crop_size": r"\n  crop_size:[^\n]{0,30}\n  - ([0-9]{1,9})",
    },
)

PROGRAMS = Programs(
    (_TRAINER,),
    _LOG,
    launcher_options={"--batch_size": "Train.batch_size={}", "--precision": "Train.amp=O1"},
    training_flags={r"paddleseg/core/val\.py": "--do_eval"},
)
