"""A frontend turns one trainer's config into a `ScanSpec`. Nothing else in the scanner tells trainers apart."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, cast

from ... import trainers
from ...errors import MemSafeError
from ...settings import Settings
from ...terms import Code, Phase
from ...trainers import TRAINERS, Trainer, names_of
from ..command import parse_trainer_words
from ..config import Config
from ..spec import ScanSpec
from .foreign import refuse_foreign_config

__all__ = ["Frontend", "describe", "spec_for_config"]


class Frontend(Protocol):
    """What a frontend's module provides."""

    FLAGS: dict[str, int | str]
    """The flags of the trainer's scripts, besides `-c` and `-o`, and how many values each takes."""

    def recognises(self, config: Config) -> bool:
        """Whether a config file, as it stands, is this trainer's."""

    def load(self, config: Config, spec: ScanSpec) -> None:
        """Merge further files and the command line into `config`, as the trainer does."""

    def describe(self, config: Config, spec: ScanSpec, splits: Sequence[str]) -> None:
        """Fill in `spec` from the merged config."""


def _frontend_of(trainer: Trainer) -> Frontend:
    return cast(Frontend, importlib.import_module(f".{trainer.frontend}", trainers.__name__))


def spec_for_config(path: str | Path, options: Sequence[str], words: Sequence[str], splits: Sequence[str]) -> ScanSpec:
    """`options` are the `-o` words, and `words` whatever else was pasted from the trainer's command line."""
    config = Config.from_file(path)
    refuse_foreign_config(config)
    trainer = next(each for each in TRAINERS if each.frontend and _frontend_of(each).recognises(config))
    frontend, spec = _frontend_of(trainer), ScanSpec(trainer.name)
    spec.command = parse_trainer_words(config.path, options, words, trainer.name, frontend.FLAGS)
    frontend.load(config, spec)
    launch = spec.command.launch
    if launch.is_supervised or "memsafe" in config.values or "memsafe_hook" in config.values:
        try:
            spec.settings = Settings.of(config.values.get("memsafe"), launch.settings)
        except MemSafeError as error:
            raise MemSafeError(f"{config.path}: {error}") from None
    return describe(trainer, config, spec, splits)


def describe(trainer: Trainer, config: Config, spec: ScanSpec, splits: Sequence[str]) -> ScanSpec:
    """Complete a spec from a merged config, which may be that of a running trainer."""
    _frontend_of(trainer).describe(config, spec, splits)
    if not spec.splits:
        reasons = " ".join(finding.message for finding in spec.findings if finding.code == Code.UNSUPPORTED)
        known = names_of(each for each in TRAINERS if each.frontend)
        reasons = reasons or f"it names no {' or '.join(splits)} data set of {known}."
        raise MemSafeError(f"{config.path}: {reasons} Its images can be scanned with: paddle-memsafe scan --images DIR")
    spec.not_examined += [f"the {name} data set" for name in (Phase.TRAIN, Phase.EVAL) if name not in splits]
    return spec
