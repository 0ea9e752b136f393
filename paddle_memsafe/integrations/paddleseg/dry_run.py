"""A dry run of PaddleSeg."""

from __future__ import annotations

import copy
import functools
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...diagnose.measurements import EvalCase, GuardedTrial, Measurements
from ...runtime import Patch
from ...runtime.rewiring import global_of, temporary_attr
from ...trainers.paddleseg import TRAINER
from ..frameworks.paddle.measuring import current_memory
from ..shared.dry_run import scratch_folder
from ..shared.dry_run.session import Evaluation, Judge, Session, seed_everything, spread_over
from ..shared.dry_run.steps import Steps, bytes_in
from ..shared.dry_run.trials import Batches
from ..shared.samples import sample_name
from .run import arguments_of, last_config
from .sample_names import file_of

__all__ = ["PATCHES"]

_DRAWS = 8  # of each sample's random augmentations
_STRIDE = 32
_RATE = "lr_scheduler.learning_rate"
_FLAG_OF_KEY = {"batch_size": "--batch_size", _RATE: "--learning_rate"}

_Size = tuple[int, int]
"""Width and height, in PaddleSeg's order."""


def _read_config(stock: Callable[..., None], config: Any, /, *args: Any, **kwargs: Any) -> None:
    """With this key, `tools/train.py` deletes and writes files in the save folder before it trains."""
    stock(config, *args, **kwargs)
    config.dic.pop("uniform_output_enabled", None)


def _train(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    import paddle

    arguments, call = arguments_of(stock, args, kwargs), inspect.signature(stock).bind(*args, **kwargs)
    dataset, real_loader = arguments["train_dataset"], paddle.io.DataLoader
    never = dict.fromkeys(("iters", "save_interval", "log_iters"), sys.maxsize)
    call.arguments.update(never, save_dir=scratch_folder(), resume_model=None, use_vdl=False, profiler_options=None)
    seed_everything()

    found = Measurements(TRAINER.name, current_memory().device, arguments["batch_size"], ["batch_size"])
    found.option_flags, found.flag_of_key = ("--opts",), _FLAG_OF_KEY
    found.workers, found.samples = arguments["num_workers"], len(dataset)
    if rate := (last_config().get("lr_scheduler") or {}).get("learning_rate"):
        found.learning_rates = {_RATE: rate}

    def train(steps: Steps) -> None:
        def loader(data: Any, *args: Any, **kwargs: Any) -> Any:
            return steps if data is dataset else real_loader(data, *args, **kwargs)

        with temporary_attr(paddle.io, "DataLoader", loader):
            inspect.unwrap(stock)(*call.args, **call.kwargs)

    session = Session(Steps(found, arguments["model"], arguments["optimizer"], train))
    with session.keeping_measurements():
        sample = _worst_training_sample(dataset, found)
        evaluate = functools.partial(
            inspect.unwrap(global_of(stock, "evaluate")),
            arguments["model"],
            precision=arguments["precision"],
            amp_level=arguments["amp_level"],
            print_detail=False,
        )
        height, width = sample["img"].shape[-2:]
        evaluations = functools.partial(_evaluations, evaluate, arguments, (width, height), found)
        batch = functools.partial(_collated, sample)  # PaddleSeg pads no batch, so all of its samples have one shape
        session.run(Batches(batch, batch, singles=dict), None if arguments["val_dataset"] is None else evaluations)


def _collated(sample: Mapping[str, Any], size: int) -> Any:
    from paddle.io.dataloader.collate import default_collate_fn

    return default_collate_fn([sample] * size)


def _worst_training_sample(dataset: Any, found: Measurements) -> Any:
    indices = _largest_images(dataset, "training", found)
    return max((dataset[index] for index in indices for _ in range(_DRAWS)), key=bytes_in)


def _largest_images(dataset: Any, kind: str, found: Measurements) -> dict[int, _Size | None]:
    """The indices of the largest image and of the thinnest, with their sizes if the data set lists its files."""
    if not file_of(dataset, 0):
        loaded = {index: bytes_in(dataset[index]) for index in spread_over(dataset)}
        if len(set(loaded.values())) > 1 and len(loaded) < len(dataset):
            found.not_examined.append(f"the largest {kind} image, since this data set lists no files")
        return {max(loaded, key=loaded.__getitem__): None}
    sizes = [_size_of(str(file_of(dataset, index))) for index in range(len(dataset))]
    largest = max(sizes, key=math.prod)
    thinnest = max(sizes, key=lambda size: (max(size) / min(size), math.prod(size)))
    return {sizes.index(size): size for size in (largest, thinnest)}


def _size_of(path: str) -> _Size:
    from PIL import Image

    with temporary_attr(Image, "MAX_IMAGE_PIXELS", None), Image.open(path) as image:
        return image.width, image.height


def _evaluations(
    evaluate: Callable[..., Any], arguments: Mapping[str, Any], training_size: _Size, found: Measurements
) -> Iterator[Evaluation]:
    dataset, test_config = arguments["val_dataset"], arguments["test_config"] or {}
    for index, size in _largest_images(dataset, "evaluation", found).items():
        image = _Validation(evaluate, dataset, index, size, test_config)
        case = EvalCase(sample_name(dataset, index), 1, batch_option="")
        pixels = math.prod(size) if size else 0
        yield Evaluation(case, pixels, image.run, functools.partial(image.try_guarded, training_size))


class _Validation:
    """The trainer's own `evaluate`, on one image."""

    def __init__(
        self, evaluate: Callable[..., Any], dataset: Any, index: int, size: _Size | None, test_config: Mapping[str, Any]
    ) -> None:
        self._evaluate = evaluate
        self._dataset = dataset
        self._index = index
        self._size = size
        self._test_config = test_config

    def run(self, share: float) -> float:
        """For a share below 1, smaller copies of its files go through the data set's own transforms."""
        if share == 1 or self._size is None:
            self._run_whole(self._test_config)
            return 1
        width, height = (min(side, max(1, round(side * math.sqrt(share) / _STRIDE)) * _STRIDE) for side in self._size)
        smaller = copy.copy(self._dataset)
        smaller.file_list = [_resized_copies(self._dataset.file_list[self._index], (width, height))]
        self._evaluate(_only(smaller, 0), **self._test_config)
        return width * height / math.prod(self._size)

    def try_guarded(self, training_size: _Size, why_it_fails: Judge) -> GuardedTrial:
        """After a refusal, it tries windows of the training images' size, or else of half the size that they have."""
        refusal = why_it_fails(lambda: self._run_whole(self._test_config))
        if not refusal:
            return GuardedTrial()
        window = list(training_size)
        if self._test_config.get("is_slide"):
            window = [min(side, own // 2) for side, own in zip(window, self._test_config["crop_size"])]
        stride = [side * 3 // 4 for side in window]
        config = {**self._test_config, "is_slide": True, "crop_size": window, "stride": stride}
        windows = f"Sliding windows of {window[0]}x{window[1]}"
        if why_it_fails(lambda: self._run_whole(config)):
            return GuardedTrial(refusal, f"{windows} do not fit either.")
        # The whole block, since `--opts` cannot set a key of a block that the file lacks.
        return GuardedTrial(refusal, f"{windows} fit, but give another result.", {"test_config": repr(config)})

    def _run_whole(self, test_config: Mapping[str, Any]) -> None:
        self._evaluate(_only(self._dataset, self._index), **test_config)


def _only(dataset: Any, index: int) -> Any:
    import paddle

    subset = paddle.io.Subset(dataset, [index])
    subset.num_classes, subset.ignore_index = dataset.num_classes, dataset.ignore_index
    return subset


def _resized_copies(paths: Sequence[str], size: _Size) -> list[str]:
    from PIL import Image

    copies = [os.path.join(scratch_folder(), f"{place}_{os.path.basename(path)}") for place, path in enumerate(paths)]
    for path, target in zip(paths, copies):
        with Image.open(path) as image:
            image.resize(size, Image.Resampling.NEAREST).save(target)
    return copies


_PARAMETERS = "model train_dataset val_dataset optimizer save_dir iters batch_size ..."
PATCHES = [
    Patch("paddleseg.cvlibs.config", "Config.__init__", "self path ...", _read_config, "the dry run"),
    Patch("paddleseg.core.train", "train", _PARAMETERS, _train, "the dry run"),
]
