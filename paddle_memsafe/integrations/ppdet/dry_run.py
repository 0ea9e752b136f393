"""A dry run of PaddleDetection."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from ...diagnose.measurements import EvalCase, Measurements, OversizeCover
from ...probes.allocator import Allocator
from ...runtime import Patch, current, is_on, settings
from ...settings import Paste
from ...trainers.ppdet.costs import UNKNOWN_DETECTION
from ...trainers.ppdet.frontend.transforms import largest_drawn_size
from ..frameworks.paddle.measuring import current_memory
from ..frameworks.paddle.meter import metering
from ..frameworks.paddle.networks import scaled_down
from ..frameworks.paddle.protocols import Layer, Tensor
from ..shared.dry_run import refuse, scratch_folder
from ..shared.dry_run.session import Evaluation, Session, seed_everything, spread_over
from ..shared.dry_run.steps import Steps, as_tensors, bytes_in
from ..shared.dry_run.trials import Batches
from ..shared.samples import sample_name
from .dry_run_batches import WorstBatches, labels_of
from .protocols import DetectionTrainer

__all__ = ["PATCHES"]

_ASSIGNERS = re.compile(r"Assign(er)?(_CR)?$|Matcher$")
_SMALL_INPUT = 1_500_000  # pixels. An input up to this size is evaluated at once
_STRIDE = 64


def _init(stock: Callable[..., None], trainer: DetectionTrainer, cfg: Any, *args: Any, **kwargs: Any) -> None:
    import paddle

    cfg.update(save_dir=scratch_folder(), output_eval=scratch_folder(), use_vdl=False, use_wandb=False)
    cfg.pop("wandb", None)
    seed_everything()
    # The trainer starts its loader at once, and the batches that it prefetched would be counted in every figure.
    with mock.patch.object(paddle.io.DataLoader, "__iter__", lambda loader: iter(())):
        stock(trainer, cfg, *args, **kwargs)


def _init_callbacks(stock: Callable[..., None], trainer: DetectionTrainer) -> None:
    """Every kind of trainer calls this as it is built. The semi-supervised ones skip `Trainer.__init__`."""
    if method := trainer.cfg.get("ssod_method"):
        refuse(f"dry-run does not measure semi-supervised training ({method}), which has a loop of its own")
    stock(trainer)


def _train(stock: Callable[..., Any], trainer: DetectionTrainer, validate: bool = False) -> None:
    loader = trainer.loader
    found = Measurements("PaddleDetection", current_memory().device, loader.batch_size, ["TrainReader.batch_size"])
    found.workers, found.samples = trainer.cfg.worker_num, len(loader.dataset)
    found.learning_rates, found.bounds_assignment = _learning_rates(trainer.cfg), is_on("targets")
    trainer.start_epoch = trainer.cfg.epoch - 1  # some heads turn to a heavier assigner after the first epochs
    trainer._compose_callback._callbacks = []  # their log lines would give losses and times that mean nothing here
    _keep_weights(trainer.lr)
    steps = trainer.loader = Steps(found, trainer.model, trainer.optimizer, lambda steps: stock(trainer, validate))
    session = Session(steps)
    with session.keeping_measurements():
        batches = WorstBatches(loader)
        found.crowded_sample, found.most_boxes = sample_name(loader.dataset, batches.crowded_index), batches.most_boxes
        found.usual_sample_bytes = batches.usual_sample_bytes
        if batches.may_miss_sizes:
            found.not_examined.append("the largest training image, since this data set lists no sizes")
        _draw_largest_size(trainer.model, found)
        _measure_assigners(trainer.model, steps, found)
        evaluations = functools.partial(_evaluations, trainer, found) if validate else None
        session.run(Batches(batches.of_size, batches.usual, batches.singles), evaluations)


def _learning_rates(cfg: Any) -> dict[str, Any]:
    """A scheduler that lists its own `values` ignores the base rate, and `-o` cannot reach into that list."""
    block = cfg.get("LearningRate") or {}
    if "base_lr" not in block or any(getattr(part, "values", None) for part in block.get("schedulers") or ()):
        return {}
    return {"LearningRate.base_lr": block["base_lr"]}


def _keep_weights(scheduler: Any) -> None:
    """A few steps on one sample can ruin a model. It would then detect nothing, and its evaluation would look cheap."""
    scheduler.get_lr, scheduler.last_lr = lambda: 0.0, 0.0


def _draw_largest_size(model: Any, found: Measurements) -> None:
    """YOLOX resizes each batch inside the model, to a size that it draws from `size_range`."""
    for layer in model.sublayers(include_self=True):
        if {"input_size", "size_stride", "size_range"} <= vars(layer).keys():
            layer.size_range = [layer.size_range[1]] * 2
            found.drawn_size = largest_drawn_size(vars(layer), type(layer).__name__)


def _parts(model: Layer) -> Iterator[Any]:
    """The layers, and the plain objects that they hold, such as assigners and NMS."""
    for layer in model.sublayers(include_self=True):
        yield layer
        for part in vars(layer).values():
            if type(part).__module__.startswith("ppdet."):
                yield from (part, *getattr(part, "__dict__", {}).values())


def _measure_assigners(model: Layer, steps: Steps, found: Measurements) -> None:
    import paddle

    allocator = Allocator(paddle)

    def measured(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        assert allocator.series
        with metering(allocator, allocator.series) as meter:
            start, result = meter.now(), stock(*args, **kwargs)
        peaks[steps.batch_size] = max(peaks.get(steps.batch_size, 0), meter.take_peak() - start)
        found.assignment_per_sample = peaks[max(peaks)] // max(peaks)
        return result

    peaks: dict[int, int] = {}
    for kind in {type(part) for part in _parts(model) if _ASSIGNERS.search(type(part).__name__)}:
        current().patcher.install_on(kind, Patch(kind.__module__, "__call__", "...", measured, "measuring assigners"))


def _evaluations(trainer: DetectionTrainer, found: Measurements) -> Iterator[Evaluation]:
    from ppdet.core.workspace import create

    for part in _parts(trainer.model):  # so that every image gets as many detections as the config allows
        for name, value in {"score_threshold": 0.0, "nms_threshold": 1.0, "update_threshold": 0.0}.items():
            if isinstance(getattr(part, name, None), float):
                setattr(part, name, value)
    dataset, reader = trainer.cfg.EvalDataset, create("EvalReader")
    dataset.check_or_download_dataset()
    dataset.parse_dataset()
    dataset.set_transform(reader._sample_transforms)
    dataset.set_kwargs(**reader.kwargs)
    has_masks = any("mask" in type(part).__name__.lower() for part in _parts(trainer.model))
    pastes_dense = has_masks and (not is_on("paste") or settings().paste is Paste.CHUNK)
    for index, original_pixels in _largest_images(dataset, found).items():
        batch = reader._batch_transforms([dataset[index] for _ in range(reader.batch_size)])
        case = EvalCase(sample_name(dataset, index), reader.batch_size, "EvalReader.batch_size")
        if isinstance(batch, list):  # a test at several scales. The oversize guard does not cover it
            yield Evaluation(case, 0, functools.partial(_evaluate, trainer, batch, False))
            continue
        input_pixels, can_scale = math.prod(batch["image"].shape[2:]), {"im_shape", "scale_factor"} <= batch.keys()
        is_large = can_scale and input_pixels > _SMALL_INPUT
        case.pastes_dense_masks = can_scale and pastes_dense
        if can_scale:
            case.cover = OversizeCover(UNKNOWN_DETECTION, reader.batch_size * input_pixels, can_tile=False)
        pixels = max(original_pixels if case.pastes_dense_masks else 0, input_pixels if is_large else 0)
        yield Evaluation(case, pixels, functools.partial(_evaluate, trainer, batch, is_large))


def _largest_images(dataset: Any, found: Measurements) -> dict[int, int]:
    """The indices of the largest image and of the thinnest, with their pixels if those are known."""
    labels = labels_of(dataset)
    if labels is None or labels.heights.max() <= 1:
        sizes = {index: bytes_in(dataset[index]) for index in spread_over(dataset)}
        if len(set(sizes.values())) > 1 and len(sizes) < len(dataset):
            found.not_examined.append("the largest evaluation image, since this data set lists no sizes")
        return {max(sizes, key=sizes.__getitem__): 0}
    pixels, ratios = labels.heights * labels.widths, labels.heights / labels.widths
    return {int(index): int(pixels[index]) for index in (np.argmax(pixels), np.argmax(np.maximum(ratios, 1 / ratios)))}


def _evaluate(trainer: DetectionTrainer, batch: Any, shrinks_input: bool, share: float) -> float:
    """A larger `scale_factor` makes the original image smaller, and with it the masks that are pasted."""
    import paddle

    inputs, scale = as_tensors(batch), math.sqrt(share)
    if share < 1 and shrinks_input:
        height, width = (max(1, round(side * scale / _STRIDE)) * _STRIDE for side in inputs["image"].shape[2:])
        inputs.update(image=scaled_down(inputs["image"], (height, width)), im_shape=inputs["im_shape"] * scale)
    elif share < 1:
        inputs["scale_factor"] = inputs["scale_factor"] / scale
    is_amp = bool(trainer.use_amp and trainer.cfg.use_gpu)
    with paddle.amp.auto_cast(enable=is_amp, level=trainer.amp_level if is_amp else "O1"):
        trainer.model(inputs)
    return math.prod(inputs["image"].shape) / batch["image"].size if shrinks_input else share


def _with_full_foreground(
    stock: Callable[..., Any], matches: Tensor, labels: Tensor, classes: Tensor, regions: int, share: float, *rest: Any
) -> Any:
    """A mask head runs on the foreground regions. An untrained model proposes few, and a trained one fills its quota."""
    import paddle

    if len(classes):
        is_in_quota = paddle.arange(len(labels)) < int(regions * share)
        labels = paddle.where(is_in_quota, paddle.ones_like(labels), labels)
    return stock(matches, labels, classes, regions, share, *rest)


_MODULE = "ppdet.engine.trainer"
PATCHES = [
    Patch(_MODULE, "Trainer.__init__", "self cfg ...", _init, "the dry run"),
    Patch(_MODULE, "Trainer._init_callbacks", "self", _init_callbacks, "the dry run"),
    Patch(_MODULE, "Trainer.train", "self validate", _train, "the dry run"),
    Patch(
        "ppdet.modeling.proposal_generator.target",
        "sample_bbox",
        "matches match_labels gt_classes batch_size_per_im fg_fraction ...",
        _with_full_foreground,
        "the dry run's figure for a mask head that has learned",
    ),
]
