"""What a trace tells of what the program was doing. These names are common to many programs."""

from __future__ import annotations

import re

from ..terms import Phase
from ..traces import Trace
from .programs import program_in

__all__ = ["is_in_loader", "is_loading", "is_saving", "is_starting_a_process", "phase_in", "phase_in_prose"]

_EVAL_FILE, _EVAL_FUNCTION = r"\b(eval\w*|val|test)\.py", r"_?eval|val_step|test_step|validat|\w*_gpu_test"
_PREDICT_FILE, _PREDICT_FUNCTION = r"\b(infer|predict)\w*\.py", r"predict|inference_"
_LOADING = (
    r"create_predictor|_create_inference_session|from_pretrained|load_predictor|load_(pretrain|weight|model|checkpoint|entire_model)|"
    r"set_state_dict|load_state_dict|create_parameter|_apply$|create_pipeline|_create_paddlex_"
)
_ENGINE_CALL = r"AnalysisPredictor::|predictor\.run\(|\[ONNXRuntimeError\]|\[E:onnxruntime"
_WHILE = "(?:的?时|过程|阶段|报错)"
_PROSE = {
    Phase.TRAIN: re.compile(rf"(?<!预)训练(?:模型)?{_WHILE}|(?:[Dd]uring|[Ww]hile|[Ww]hen) training"),
    Phase.EVAL: re.compile(rf"(?:评估|验证){_WHILE}|[Dd]uring (?:evaluation|validation)"),
    Phase.PREDICT: re.compile(rf"(?:推理|预测){_WHILE}|[Dd]uring (?:inference|prediction)"),
}
_SERIALIZER = r"(framework/io|torch/serialization)\.py"


def phase_in(trace: Trace) -> Phase | None:
    if program_in(str(trace)).is_deployed:
        return Phase.PREDICT
    if trace.has(file=_EVAL_FILE) or trace.has(function=_EVAL_FUNCTION):
        return Phase.EVAL
    if trace.has(file=_PREDICT_FILE) or trace.has(function=_PREDICT_FUNCTION):
        return Phase.PREDICT
    if trace.has(function="train|fit$|backward") or trace.mentions("egr::(?:Run)?Backward"):
        return Phase.TRAIN
    return Phase.PREDICT if trace.mentions(_ENGINE_CALL) else None


def phase_in_prose(text: str) -> Phase | None:
    """The phase that a person's words round a pasted message name, if they name only one."""
    named = [phase for phase, words in _PROSE.items() if words.search(text)]
    return named[0] if len(named) == 1 else None


def is_loading(trace: Trace) -> bool:
    """Whether a model was being built or loaded."""
    return trace.has(function=_LOADING) or trace.has(_SERIALIZER, "_?load")


def is_in_loader(trace: Trace) -> bool:
    return trace.has(function="__getitem__|_worker_loop|_thread_loop")


def is_starting_a_process(trace: Trace) -> bool:
    """The parent fails in the fork. A spawned child fails while it imports the script again."""
    last = Trace(trace.frames[-1:])
    is_forking = last.has(function="_launch$|_execute_child|spawn_worker") or last.mentions(r"os\.fork\(|fork: ")
    return is_forking or trace.has(r"multiprocessing/spawn\.py", "_fixup_main_from")


def is_saving(trace: Trace) -> bool:
    return trace.has(function="save_model|save_checkpoint|_pickle_save") or trace.has(_SERIALIZER, "_?save")
