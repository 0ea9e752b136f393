"""A dry run of PaddleOCR."""

from __future__ import annotations

import functools
import inspect
import itertools
import logging
import math
import os
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from ...diagnose.measurements import EvalCase, Measurements, OversizeCover
from ...errors import MemSafeError
from ...pricing import NetworkCosts
from ...runtime import Patch, current
from ...runtime.rewiring import global_of, with_globals
from ...scan.checks.estimates import Site
from ...scan.config import Config
from ...terms import Phase
from ...trainers.ppocr import TRAINER
from ...trainers.ppocr.frontend.datasets import detector_of
from ..frameworks.paddle.measuring import current_memory
from ..frameworks.paddle.protocols import DataLoader
from ..shared.dry_run import refuse, scratch_folder
from ..shared.dry_run.session import FIRST_PIXELS, Evaluation, Session, seed_everything, spread_over
from ..shared.dry_run.steps import Steps, as_tensors, bytes_in
from ..shared.dry_run.trials import Batches
from ..shared.preflight import scan_live
from ..shared.samples import sample_name

__all__ = ["PATCHES"]

_BATCHES_SEEN = 50  # of a sampler that varies the size of its images, enough to meet each size
_STRIDE = 32
_NUMBERS_SAMPLES = (
    "PGProcessTrain"  # it writes each sample's place in the batch into its targets, so it is told the size
)
_RATE_KEYS = ("learning_rate", "values", "max_lr", "start_lr", "end_lr", "min_lr")  # of the schedulers


class _StockEvaluation:
    """The trainer's own `eval`, which knows what each kind of model must be called with."""

    def __init__(self) -> None:
        self.function: Callable[..., Any] | None = None
        self.arguments: dict[str, Any] = {}

    def run_model_on(self, batch: Any) -> None:
        """Stops before post-processing, which takes host memory alone, and minutes on an untrained model's output."""
        assert self.function
        no_bar = functools.partial(global_of(self.function, "tqdm"), disable=True)
        loader = [as_tensors(batch)] * 2  # on Windows the trainer leaves out the last batch
        stops = {"valid_dataloader": loader, "post_process_class": _stop, "eval_class": _stop}
        with suppress(_ModelDone):
            with_globals(self.function, tqdm=no_bar)(**{**self.arguments, **stops})


class _ModelDone(Exception):
    pass


def _stop(*args: object, **kwargs: object) -> NoReturn:
    raise _ModelDone


def _merge_config(stock: Callable[..., Any], config: Any, opts: Any) -> Any:
    config = stock(config, opts)
    config["Global"].update(save_model_dir=scratch_folder(), use_visualdl=False, use_wandb=False)
    config.pop("wandb", None)
    return config


def _eval(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, float]:
    """The training loop calls this after each step. It notes the call for later, and gives a metric that saves nothing."""
    evaluation = current().state(_StockEvaluation)
    evaluation.function = inspect.unwrap(stock)
    evaluation.arguments = dict(inspect.signature(stock).bind(*args, **kwargs).arguments)
    return {evaluation.arguments["eval_class"].main_indicator: math.nan}


def _train(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    arguments = dict(inspect.signature(stock).bind(*args, **kwargs).arguments)
    config, loader, eval_loader = arguments["config"], arguments["train_dataloader"], arguments["valid_dataloader"]
    if config["Train"]["dataset"]["name"] == "LaTeXOCRDataSet":
        refuse("dry-run does not measure LaTeXOCRDataSet, which makes its own batches")
    config["Global"].update(eval_batch_step=1, eval_batch_epoch=None)
    seed_everything()

    sampler, rates = config["Train"].get("sampler") or {}, config["Optimizer"].get("lr") or {}
    keys = ["Train.loader.batch_size_per_card", *(["Train.sampler.first_bs"] if "first_bs" in sampler else [])]
    batch_size = sampler.get("first_bs") or config["Train"]["loader"]["batch_size_per_card"]
    found = Measurements("PaddleOCR", current_memory().device, batch_size, keys, workers=loader.num_workers)
    found.samples = len(loader.dataset)
    found.learning_rates = {f"Optimizer.lr.{key}": rates[key] for key in _RATE_KEYS if rates.get(key)}
    transforms = config["Train"]["dataset"].get("transforms") or []
    if any(_NUMBERS_SAMPLES in transform for transform in transforms):
        found.transforms_with_batch_size = {"Train.dataset.transforms": transforms}
    # The loop's log lines would give losses, times and a schedule that mean nothing here.
    arguments["logger"] = logging.Logger("trainer", logging.ERROR)

    def train(steps: Steps) -> None:
        stock(**{**arguments, "train_dataloader": steps})

    session = Session(Steps(found, arguments["model"], arguments["optimizer"], train))
    with session.keeping_measurements():
        detector = _detector(config)
        largest = _largest_inputs(config) if detector else {}
        batches = _batches(loader, found, largest.get(Phase.TRAIN))
        evaluations = functools.partial(_evaluations, eval_loader, found, largest.get(Phase.EVAL), detector)
        has_eval = eval_loader is not None and len(eval_loader) > 0
        session.run(batches, evaluations if has_eval else None)


def _detector(config: Mapping[str, Any]) -> NetworkCosts | None:
    """What `scan` takes this model to cost, if it is a text detector."""
    architecture = config["Architecture"]
    models = [architecture, *(architecture.get("Models") or {}).values()]
    is_detector = any(model.get("model_type") == "det" for model in models)
    return detector_of(Config(dict(config), "the config")) if is_detector else None


def _largest_inputs(config: Mapping[str, Any]) -> dict[str, str]:
    """For each split that `scan` can read, the image that reaches the network with the most pixels."""
    try:
        splits = scan_live(TRAINER, dict(config), [Phase.TRAIN, Phase.EVAL]).splits
    except MemSafeError:  # a data set of the user's own kind
        return {}
    return {split.name: estimate.sample for split in splits for estimate in split.worst.at(Site.INPUT)[:1]}


def _worst_index(dataset: Any, largest: str | None, load: Callable[[int], Any], found: Measurements) -> int:
    """The index of the image `largest`. If that is not known, the worst of a few samples, which `load` gives."""
    if largest is not None:
        for index in range(len(dataset)):
            if os.path.normpath(str(sample_name(dataset, index))) == os.path.normpath(largest):
                return index
    sizes = {index: bytes_in(load(index)) for index in (*_longest_label(dataset), *spread_over(dataset))}
    if len(set(sizes.values())) > 1 and len(sizes) < len(dataset):
        gap = f"the largest {str(dataset.mode).lower()} sample, since sizes differ and only {len(sizes)} were loaded"
        found.not_examined.append(gap)
    return max(sizes, key=sizes.__getitem__)


def _longest_label(dataset: Any) -> list[int]:
    """Its index, if the labels are lines. The memory of an attention decoder follows the label's length."""
    lines = getattr(dataset, "data_lines", ())
    order = getattr(dataset, "data_idx_order_list", range(len(lines)))
    return [max(range(len(order)), key=lambda index: len(lines[order[index]].split(b"\t", 1)[-1]))] if lines else []


def _collated(loader: DataLoader, indices: list[Any]) -> Any:
    from paddle.io.dataloader.collate import default_collate_fn

    for op in getattr(loader.dataset, "ops", ()):
        if type(op).__name__ == _NUMBERS_SAMPLES:
            op.batch_size, op.img_id = len(indices), 0
    return (loader.collate_fn or default_collate_fn)([loader.dataset[index] for index in indices])


def _batches(loader: DataLoader, found: Measurements, largest: str | None) -> Batches:
    """A multi-scale sampler draws `(width, height, index, ratio)`, and fewer samples at a larger size."""

    def pixels(batch: Any) -> int:
        return len(batch) * (math.prod(batch[0][:2]) if isinstance(batch[0], (tuple, list)) else 1)

    seen = list(itertools.islice(iter(loader.batch_sampler), _BATCHES_SEEN))
    heaviest, rng = max(seen, key=pixels), random.Random(0)
    is_multi_scale = isinstance(heaviest[0], (tuple, list))

    def key_like(drawn: Any, index: int) -> Any:
        return (*drawn[0][:2], index, *drawn[0][3:]) if is_multi_scale else index

    def count_like(drawn: Any, size: int) -> int:
        return math.ceil(size * min(1.0, len(drawn) / found.batch_size)) if is_multi_scale else size

    index = _worst_index(loader.dataset, largest, lambda index: loader.dataset[key_like(heaviest, index)], found)

    def worst(size: int) -> Any:
        return _collated(loader, [key_like(heaviest, index)] * count_like(heaviest, size))

    def usual(size: int) -> Any:
        drawn = rng.choice(seen)
        indices = rng.choices(range(len(loader.dataset)), k=count_like(drawn, size))
        return _collated(loader, [key_like(drawn, index) for index in indices])

    return Batches(worst, usual, singles=dict)


def _evaluations(
    loader: DataLoader, found: Measurements, largest: str | None, detector: NetworkCosts | None
) -> Iterator[Evaluation]:
    """A detector's image is approached through crops, and any other model's batch through smaller batches."""
    index = _worst_index(loader.dataset, largest, loader.dataset.__getitem__, found)
    batch_size = min(len(loader.dataset), loader.batch_sampler.batch_size)
    case = EvalCase(sample_name(loader.dataset, index), batch_size, "Eval.loader.batch_size_per_card")
    run_model_on = current().state(_StockEvaluation).run_model_on

    def evaluate_samples(share: float) -> float:
        count = math.ceil(share * batch_size)
        run_model_on(_collated(loader, [index] * count))
        return count / batch_size

    if detector is None:
        yield Evaluation(case, batch_size * FIRST_PIXELS, evaluate_samples)  # so that it starts from one sample
        return
    images, *labels = _collated(loader, [index] * batch_size)

    def evaluate_crop(share: float) -> float:
        part = _cropped(images, share)
        run_model_on([part, *labels])
        return float(part.size / images.size)

    case.cover = OversizeCover(detector, images.size // images.shape[1], can_tile=True)
    yield Evaluation(case, case.cover.pixels, evaluate_crop)


def _cropped(images: np.ndarray, share: float) -> np.ndarray:
    """To about that share of their pixels, at a size that a detector can take."""
    height, width = images.shape[2:]
    rows = min(height, max(_STRIDE, round(height * math.sqrt(share) / _STRIDE) * _STRIDE))
    columns = min(width, max(_STRIDE, round(share * height * width / rows / _STRIDE) * _STRIDE))
    return images if share == 1 else images[:, :, :rows, :columns]


PATCHES = [
    Patch(module, target, parameters, wrapper, "the dry run", optional=True)
    for module in ("tools.program", "paddleocr.tools.program")
    for target, parameters, wrapper in (
        ("merge_config", "config opts", _merge_config),
        ("train", "config train_dataloader valid_dataloader device model ...", _train),
        ("eval", "model valid_dataloader post_process_class eval_class ...", _eval),
    )
]
