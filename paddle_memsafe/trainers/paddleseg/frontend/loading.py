"""Merges `_base_` files and `--opts` words as PaddleSeg does."""

from __future__ import annotations

import ast
from dataclasses import replace
from pathlib import Path
from typing import Any

from ....errors import MemSafeError
from ....scan.bases import check_base
from ....scan.command import Syntax
from ....scan.config import Config
from ....scan.frontends.encodings import check_config_encodings
from ....scan.spec import ScanSpec

__all__ = ["SYNTAX", "load"]

_SWITCHES = """--do_eval --use_vdl --use_ema --use_multilabel --to_static_training --for_fd --aug_eval --aug_pred
    --flip_horizontal --flip_vertical --is_slide"""
_WITH_A_VALUE = """--device --device_id --save_dir --num_workers --resume_model --iters --batch_size --learning_rate
    --save_interval --log_iters --keep_checkpoint_max --early_stop_intervals --seed --precision --amp_level
    --profiler_options --data_format --repeats --output_op --model_path --image_path --auc_roc"""
_EVALUATION_FLAGS = ("--is_slide", "--crop_size", "--stride", "--aug_eval", "--scales")
SYNTAX = Syntax(
    {
        **dict.fromkeys(_SWITCHES.split(), 0),
        **dict.fromkeys(_WITH_A_VALUE.split(), 1),
        **dict.fromkeys(["--crop_size", "--stride"], 2),
        **dict.fromkeys(["--scales", "--input_shape", "--custom_color"], "+"),
    },
    config_flags=["--config"],
    option_flags=["--opts"],
    takes_settings=False,  # --opts refuses a key whose block the config lacks
    scanned_flags=[*_EVALUATION_FLAGS, "--use_multilabel"],
    device_flag="--device",
)


def load(config: Config, spec: ScanSpec) -> None:
    command = spec.command
    if not command.is_pasted:
        spec.command = replace(command, flags=["--do_eval"])
    elif command.script == SYNTAX.script and any(flag[2:] in command.flag_values for flag in _EVALUATION_FLAGS):
        spec.command = replace(command, script="tools/val.py")  # train.py has no such flags
    config.values = _Bases(config).under(Path(config.path), config.values, [])
    for word in command.options:
        _override(config, word)
    check_config_encodings(config, spec, readable=["utf-8"])


class _Bases:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._files_read = 0

    def under(self, path: Path, values: dict[str, Any], includers: list[Path]) -> dict[str, Any]:
        """A file's values, laid over those of its bases. An earlier base beats a later one."""
        self._files_read += 1
        check_base(self._config.path, "_base_", path, includers, self._files_read)
        bases = values.pop("_base_", [])
        bases = [bases] if isinstance(bases, str) else bases
        if not isinstance(bases, list) or not all(isinstance(base, str) for base in bases):
            raise MemSafeError(f"{path}: _base_ must be a path, or a list of paths")
        for base in bases:
            base_path = path.parent / base.replace("\0", "")
            try:
                base_values = self._config.read_file(base_path)
            except MemSafeError as error:
                raise MemSafeError(f"{error} (listed under _base_ in {path})") from None
            values = _merged(values, self.under(base_path, base_values, [*includers, path]))
        return values


def _merged(own: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    if not own.get("_inherited_", True):
        return {key: value for key, value in own.items() if key != "_inherited_"}
    merged = dict(base)
    for key, value in own.items():
        goes_inside = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(value, base[key]) if goes_inside else value
    return merged


def _override(config: Config, word: str) -> None:
    """The value is a Python literal, or else text. It is not YAML, so `false` is text, which counts as true."""
    if word.count("=") != 1:
        raise MemSafeError(f"--opts takes KEY=VALUE with one equals sign, got {word!r}")
    key, text = word.split("=")
    *parents, last = key.split(".")
    holder = config.values
    for parent in parents:
        if not isinstance(holder.get(parent), dict):
            raise MemSafeError(f"PaddleSeg refuses --opts {word}, because {config.path} has no block {parent}")
        holder = holder[parent]
    try:
        holder[last] = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        holder[last] = text
