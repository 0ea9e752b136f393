"""Merges `_BASE_` files, `--slim_config` and `-o` words as PaddleDetection does."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ....errors import MemSafeError
from ....scan.bases import check_base
from ....scan.command import Syntax, option
from ....scan.config import Config, Tagged, parse_options
from ....scan.frontends.encodings import check_locale_encodings
from ....scan.spec import Fix, ScanSpec
from ....terms import Code, Severity

__all__ = ["SYNTAX", "load"]

_SWITCHES = """--eval --amp --fleet --use_wandb --save_prediction_only --save_proposals --to_static --json_eval --bias
    --classwise --slice_infer --for_fd"""
_WITH_A_VALUE = """-r --resume --slim_config --enable_ce --use_vdl --vdl_log_dir --profiler_options --proposals_path
    --output_eval --combine_method --match_threshold --match_metric --infer_dir --infer_list --infer_img --output_dir
    --draw_threshold --save_threshold --do_eval --save_results --visualize --rtn_im_file --export_serving_model"""
_FLAGS: dict[str, int | str] = {
    **dict.fromkeys(_SWITCHES.split(), 0),
    **dict.fromkeys(_WITH_A_VALUE.split(), 1),
    "--use_wandb": "?",
    "--slice_size": "+",
    "--overlap_ratio": "+",
}
SYNTAX = Syntax(_FLAGS, scanned_flags=["--slim_config"])
_DATASETS = ("TrainDataset", "EvalDataset")


def load(config: Config, spec: ScanSpec) -> None:
    if not spec.command.is_pasted:
        spec.command = replace(spec.command, flags=["--eval"])
    merger = _Merger(config)
    merger.add_file(Path(config.path), config.values, [])
    if slim_path := spec.command.flag_values.get("slim_config"):
        slim = config.read_file(Path(slim_path))
        if slim.get("slim") == "Distill":  # that file describes the teacher
            spec.not_examined.append(f"the teacher model of {slim_path}")
        else:
            merger.add_file(Path(slim_path), slim, [])
    merger.add(_overrides(spec), "-o")
    config.values = merger.values

    for key, where in merger.replaced_objects.items():
        message = (
            f"{key} is written as !{config.get(f'{key}.name')}, so {where} replaces it whole instead of changing "
            "one of its values, and the trainer stops."
        )
        spec.add_finding(Code.BAD_CONFIG, Severity.ERROR, message, spec.fix_with(option(key, config.get(key))))
    check_locale_encodings(config, spec)


def _overrides(spec: ScanSpec) -> dict[str, Any]:
    """The `-o` words as nested values. The trainer starts the second level afresh for each word that goes deeper."""
    kept: dict[tuple[str, ...], tuple[str, Any]] = {}
    for word, keys, value in parse_options(spec.command.options):
        if len(keys) > 2:
            for earlier in [other for other in kept if list(other[:2]) == keys[:2] and list(other) != keys]:
                message = (
                    f"PaddleDetection drops -o {kept.pop(earlier)[0]}, because a later word shares its first two keys."
                )
                fix = Fix("Give them as one word, as in -o 'A.b={c: 1, d: 2}'")
                spec.add_finding(Code.IGNORED_SETTING, Severity.WARNING, message, fix)
        elif len(keys) == 1:
            kept = {other: item for other, item in kept.items() if other[0] != keys[0]}
        kept[tuple(keys)] = word, value
    overrides: dict[str, Any] = {}
    for path, (_, value) in kept.items():
        for key in reversed(path):
            value = {key: value}
        overrides = _merged(overrides, value)
    return overrides


class _Merger:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._files_read = 0
        self.values: dict[str, Any] = {}
        self.replaced_objects: dict[str, str] = {}
        """Tagged data sets that plain values were laid over, and where. The values are merged as the user meant."""

    def add(self, values: dict[str, Any], where: str) -> None:
        for key in _DATASETS:
            if isinstance(values.get(key), Tagged):
                self.replaced_objects.pop(key, None)
            elif isinstance(values.get(key), dict) and isinstance(self.values.get(key), Tagged):
                self.replaced_objects[key] = where
        self.values = _merged(self.values, values)

    def add_file(self, path: Path, values: dict[str, Any], includers: list[Path]) -> None:
        """Add the files under `_BASE_`, then the file's own values."""
        self._files_read += 1
        check_base(self._config.path, "_BASE_", path, includers, self._files_read)
        bases = values.pop("_BASE_", None) or []
        if not isinstance(bases, list) or not all(isinstance(base, str) for base in bases):
            raise MemSafeError(f"{path}: _BASE_ must be a list of paths")
        for base in bases:
            base_path = path.parent / os.path.expanduser(base.replace("\0", ""))
            try:
                base_values = self._config.read_file(base_path)
            except MemSafeError as error:
                raise MemSafeError(f"{error} (listed under _BASE_ in {path})") from None
            self.add_file(base_path, base_values, [*includers, path])
        self.add(values, str(path))


def _merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    merged = type(old)(old)
    for key, value in new.items():
        goes_inside = isinstance(old.get(key), dict) and type(value) is dict
        merged[key] = _merged(old[key], value) if goes_inside else value
    return merged
