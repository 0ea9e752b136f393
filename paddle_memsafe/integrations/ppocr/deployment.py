"""PaddleOCR 2's `PaddleOCR()`, and the scripts in `tools/infer/` of every release."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...input_costs import PADDLEOCR_2
from ...runtime import Patch, current, is_on, report_unprotected, when_on
from ...runtime.rewiring import temporary_attr
from ...runtime.service import service
from ...terms import Protection
from ...trainers.ppocr.frontend.transforms import det_resize_for_test
from ..shared.deployed.detection import detect, limited_resize
from ..shared.deployed.exported import Engine
from ..shared.deployed.predictors import Predictor, RunModel, predictor_for
from ..shared.deployed.protocols import NativeConfig, NativePredictor
from ..shared.deployed.recognition import recognise
from ..shared.deployed.turns import in_turn
from .loading import with_fixed_size
from .oversize import with_scale
from .uploads import call_on_array

__all__ = ["PATCHES"]

_STITCHABLE = ("DB", "DB++")
_ANY_WIDTH = ("CRNN", "SVTR_LCNet", "SVTR_HGNet")  # the other recognisers resize every line to one size
_OTHER_DEVICES = ("npu", "mlu", "xpu", "gcu", "metax_gpu")  # stock puts a model on the first card of these
_RUN_IN_BANDS = ("cpu", "gpu", "npu", "mlu")
_CACHED_SHAPES = 1  # oneDNN keeps a copy of the weights for each input shape, and by default for ten shapes
_GUARDED_CLASSES = {"det": "TextDetector", "rec": "TextRecognizer", "cls": "TextClassifier"}
_THREADS = "calls from several threads"
# Every other class that holds a predictor, by its module, and the mode that it is created with.
# These have no guard, but threads must take turns on them.
_OTHER_MODELS = {
    "tools.infer.predict_e2e": ("TextE2E", "e2e"),
    "tools.infer.predict_sr": ("TextSR", "sr"),
    "ppstructure.layout.predict_layout": ("LayoutPredictor", "layout"),
    "ppstructure.table.predict_structure": ("TableStructurer", "table"),
    "ppstructure.kie.predict_kie_token_ser": ("SerPredictor", "ser"),
    "ppstructure.kie.predict_kie_token_ser_re": ("SerRePredictor", "re"),
}


def _predictor_of(model: Any) -> Predictor | None:
    """For a `TextDetector` or a `TextRecognizer`. None, with a warning, if its back end is not covered."""
    config = model.config
    if model.use_onnx or config.tensorrt_engine_enabled():
        report_unprotected(
            f"PaddleOCR runs its models with {'ONNX Runtime' if model.use_onnx else 'TensorRT'}, which no guard covers.",
            "If memory runs out, lower det_limit_side_len, with det_limit_type set to max.",
        )
        return None
    return _predictor_for(model.predictor, config, getattr(model, "args", None))


def _predictor_for(native: NativePredictor, config: NativeConfig, args: object) -> Predictor:
    device = _device(config, args)
    return predictor_for(native, device, lambda: _engine(config, device.partition(":")[0]))


def _device(config: NativeConfig, args: object) -> str:
    """A `Config` does not tell Python of a plug-in device, so that is read from the script's arguments."""
    if config.use_gpu():
        return f"gpu:{config.gpu_device_id()}"
    if config.use_xpu():
        return f"xpu:{config.xpu_device_id()}"
    return next((f"{kind}:0" for kind in _OTHER_DEVICES if getattr(args, f"use_{kind}", False)), "cpu")


def _engine(config: NativeConfig, kind: str) -> Engine | None:
    from paddle import inference

    if kind not in _RUN_IN_BANDS:
        return None

    def new_config(program: str, weights: str) -> Any:
        copied = inference.Config(config)
        copied.set_model(program, weights)
        for name in set(copied.pass_builder().all_passes()).difference(config.pass_builder().all_passes()):
            copied.delete_pass(name)
        return copied

    files = Path(config.prog_file()).absolute(), Path(config.params_file()).absolute()
    return Engine(*files, is_on_cpu=kind == "cpu", new_config=new_config)


def _run_model(model: Any, x: np.ndarray) -> list[np.ndarray]:
    model.input_tensor.copy_from_cpu(x)
    model.predictor.run()
    return [output.copy_to_cpu() for output in model.output_tensors]


class _Relay:
    """Stands in for a predictor and its handles, so that stock code's run of the model goes through `run_model`.

    Stock calls `input_tensor.copy_from_cpu(x)` with `[batch, 3, height, width]`, then `predictor.run()`, then
    `copy_to_cpu()` on each output handle. Each call has its own relay, so threads do not mix their inputs.
    """

    def __init__(self, run_model: Callable[[np.ndarray], list[np.ndarray]]) -> None:
        self._run_model = run_model
        self._input: Any = None
        self._outputs: list[np.ndarray] = []

    def model_like(self, model: Any) -> Any:
        relayed = copy.copy(model)
        relayed.predictor = relayed.input_tensor = self
        relayed.output_tensors = [self] * len(model.output_tensors)
        return relayed

    def copy_from_cpu(self, x: np.ndarray) -> None:
        self._input = x

    def run(self) -> None:
        x, self._input = self._input, None
        self._outputs = list(self._run_model(x))

    def copy_to_cpu(self) -> np.ndarray:
        return self._outputs.pop(0)


def _predict(stock: Callable[..., Any], self: Any, img: np.ndarray) -> Any:
    predictor = _predictor_of(self)
    if predictor is None:
        return _in_turn(stock, self, img)
    run_model, scale = functools.partial(_run_model, self), None

    def run_guarded(x: np.ndarray) -> list[np.ndarray]:
        nonlocal scale
        outcome = detect(predictor, run_model, x, self.det_algorithm in _STITCHABLE)
        scale = outcome.scale
        return outcome.output

    detector = _Relay(run_guarded).model_like(self)
    detector.postprocess_op = lambda maps, shapes: self.postprocess_op(maps, with_scale(shapes, scale))
    with call_on_array(img, self, copies=2):
        detector.preprocess_op = [_limited(op, predictor, run_model, img) for op in self.preprocess_op]
        return stock(detector, img)


def _limited(op: Any, predictor: Predictor, run_model: RunModel, image: np.ndarray) -> Any:
    if type(op).__name__ != "DetResizeForTest":
        return op
    source = image.shape[0], image.shape[1]
    size = limited_resize(predictor, run_model, source, det_resize_for_test(source, vars(op)), PADDLEOCR_2.normalising)
    op = with_fixed_size(op, size) if size else copy.copy(op)
    op.memsafe_is_limited = True
    return op


def _recognise(stock: Callable[..., Any], self: Any, img_list: Sequence[np.ndarray]) -> Any:
    """Stock sorts the lines by width, and pads each batch to its widest. Here it is given one batch at a time."""
    predictor = _predictor_of(self)
    if predictor is None or self.rec_algorithm not in _ANY_WIDTH or not len(img_list):
        return _in_turn(stock, self, img_list)
    channels, height, least_width = self.rec_image_shape[:3]
    widths = [max(least_width, int(height * _ratio(line))) for line in img_list]
    run_model = functools.partial(_run_model, self)
    relayed = _Relay(functools.partial(predictor.run, run_model)).model_like(self)
    with service().call():
        service().begin_step([len(img_list), channels, height, max(widths)])
        if not is_on("oversize"):
            return stock(relayed, img_list)
        # In stock's own order, which decides the batch of each line when several have the same shape.
        order = np.argsort(np.array([_ratio(line) for line in img_list])).tolist()
        results: dict[int, Any] = {}
        began = time.time()
        for start in range(0, len(order), self.rec_batch_num):
            indices = order[start : start + self.rec_batch_num]
            run = functools.partial(_recognise_some, stock, relayed, [img_list[index] for index in indices])
            batch_widths = [widths[index] for index in indices]
            results.update(zip(indices, recognise(predictor, run_model, (channels, height), batch_widths, run)))
        return [results[index] for index in range(len(img_list))], time.time() - began


def _ratio(line: np.ndarray) -> float:
    return float(line.shape[1] / line.shape[0])


def _recognise_some(
    stock: Callable[..., Any], model: Any, batch: list[np.ndarray], chosen: range, width: int
) -> list[Any]:
    """The `chosen` lines of a batch, which is sorted by width. `width` is the batch's own, or less for a single line."""
    import cv2

    height, least_width = model.rec_image_shape[1:3]
    lines, batch_ratio = batch[chosen.start : chosen.stop], max(least_width / height, _ratio(batch[-1]))
    if width < int(height * batch_ratio):
        if int(height * _ratio(lines[0])) > width:
            lines = [cv2.resize(lines[0], (width, height), interpolation=cv2.INTER_AREA)]
    elif len(lines) < len(batch):
        model = _padding_to(model, batch_ratio)
    # Stock sorts them again, and may swap lines of one shape. Each is put where that sort brings it back to its row.
    places = np.argsort(np.array([_ratio(line) for line in lines]))
    results = stock(model, [lines[row] for row in np.argsort(places)])[0]
    return [results[place] for place in places]


def _padding_to(model: Any, ratio: float) -> Any:
    """A copy of a recogniser that pads lines as if the widest of their batch had this ratio of width to height."""

    def decode(*args: Any, **kwargs: Any) -> Any:
        if "max_wh_ratio" in kwargs:  # which places the boxes of words
            kwargs["max_wh_ratio"] = ratio
        return model.postprocess_op(*args, **kwargs)

    padding = copy.copy(model)
    padding.resize_norm_img = lambda line, own_ratio: model.resize_norm_img(line, ratio)
    padding.postprocess_op = decode
    return padding


def _in_turn(stock: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """ONNX Runtime can serve several threads at once."""
    return stock(self, *args, **kwargs) if getattr(self, "use_onnx", False) else in_turn(stock, self, *args, **kwargs)


def _read_page(stock: Callable[..., Any], self: Any, img: Any, *args: Any, **kwargs: Any) -> Any:
    is_sliced = kwargs.get("slice") or any(args[1:2])
    with call_on_array(img, None if is_sliced else self.text_detector, copies=2 if is_sliced else 3):
        return stock(self, img, *args, **kwargs)


def _unguarded(mode: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The model may have been created before the toolkit was switched on."""
    _report_other_model(mode)
    return _in_turn(stock, *args, **kwargs)


def _report_other_model(mode: str) -> None:
    report_unprotected(f"PaddleOCR's exported {mode} model is not one that a guard covers.")


def _create_predictor(stock: Callable[..., Any], args: Any, mode: str, *more: Any, **kwargs: Any) -> Any:
    """A script such as `predict_det.py` defines its class in `__main__`, where no import can show it."""
    patcher = current().patcher
    patcher.install(_PATCHES_OF_SCRIPTS)
    if mode not in _GUARDED_CLASSES:
        _report_other_model(mode)
    elif not any(patch.target.startswith(_GUARDED_CLASSES[mode]) for patch in [*patcher.applied(), *patcher.refused()]):
        report_unprotected(
            f"This script loads a {mode} model, but has no {_GUARDED_CLASSES[mode]} for a guard to cover."
        )
    from paddle import inference

    def create_with_small_cache(config: Any, create: Callable[[Any], Any] = inference.create_predictor) -> Any:
        if not config.use_gpu():
            config.set_mkldnn_cache_capacity(_CACHED_SHAPES)
        return create(config)

    with temporary_attr(inference, "create_predictor", create_with_small_cache):
        created = stock(args, mode, *more, **kwargs)
    native, *_, config = created
    if mode in ("det", "rec") and config is not None and not config.tensorrt_engine_enabled():
        _predictor_for(native, config, args)  # now, while its arguments are known and its files unchanged
    return created


def _model_patches(detector: str, recogniser: str, classifier: str, system: str, optional: bool) -> list[Patch]:
    patch = functools.partial(Patch, when=when_on("enable"), optional=optional)
    guard = functools.partial(patch, guard=Protection.LARGE_INPUTS)
    uses = "copy_from_cpu output_tensors postprocess_op"
    sorts_and_pads = f"{uses} argsort resize_norm_img"
    return [
        guard(detector, "TextDetector.predict", "self img", _predict, "large pages", uses=f"{uses} preprocess_op"),
        guard(recogniser, "TextRecognizer.__call__", "self img_list", _recognise, "long lines", uses=sorts_and_pads),
        patch(classifier, "TextClassifier.__call__", "self img_list", _in_turn, _THREADS),
        patch(system, "TextSystem.__call__", "self img ...", _read_page, "one step for each page"),
    ]


_PATCHES_OF_SCRIPTS = _model_patches("__main__", "__main__", "__main__", "__main__", optional=True)
PATCHES = [
    *(
        Patch(
            f"{package}{module}",
            f"{name}.__call__",
            "self ...",
            functools.partial(_unguarded, mode),
            _THREADS,
            when_on("enable"),
        )
        for module, (name, mode) in _OTHER_MODELS.items()
        for package in ("", "paddleocr.")
    ),
]
for _package in ("tools.infer", "paddleocr.tools.infer"):
    _modules = [f"{_package}.predict_{name}" for name in ("det", "rec", "cls", "system")]
    PATCHES += _model_patches(_modules[0], _modules[1], _modules[2], _modules[3], optional=False)
    PATCHES.append(
        Patch(
            f"{_package}.utility",
            "create_predictor",
            "args mode ...",
            _create_predictor,
            "the scripts",
            when_on("enable"),
        )
    )
