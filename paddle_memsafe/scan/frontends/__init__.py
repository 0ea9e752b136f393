"""A frontend turns one trainer's config into a `ScanSpec`. Nothing else in the scanner tells trainers apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol, cast

from ...errors import MemSafeError
from ...settings import Settings
from ...terms import Code, Phase, Severity
from ...trainers import TRAINERS, Trainer, names_of
from ..command import Syntax, parse_trainer_words
from ..config import Config
from ..spec import ScanSpec
from .modules import module_of

__all__ = ["Frontend", "Request", "describe", "spec_for_config", "syntax_of"]


class Request(NamedTuple):
    """What the user gave beside the config."""

    splits: Sequence[str]
    options: Sequence[str] = ()
    """The words after the last `-o`."""
    earlier_options: Sequence[str] = ()
    """The words after any other `-o`."""
    words: Sequence[str] = ()
    """Whatever else was pasted from the trainer's command line."""
    device: str | None = None
    images: str | None = None


class Frontend(Protocol):
    """What a frontend's module provides."""

    SYNTAX: Syntax

    def recognises(self, config: Config) -> bool:
        """Whether a config file, as it stands, is this trainer's."""

    def load(self, config: Config, spec: ScanSpec) -> None:
        """Merge further files and the command line into `config`, as the trainer does."""

    def describe(self, config: Config, spec: ScanSpec, splits: Sequence[str]) -> None:
        """Fill in `spec` from the merged config."""


def _frontend_of(trainer: Trainer) -> Frontend:
    return cast(Frontend, module_of(str(trainer.frontend)))


def syntax_of(trainer: Trainer) -> Syntax:
    return _frontend_of(trainer).SYNTAX


def spec_for_config(path: str | Path, request: Request) -> ScanSpec:
    config = Config.from_file(path)
    trainer = next(each for each in TRAINERS if each.frontend and _frontend_of(each).recognises(config))
    frontend, spec = _frontend_of(trainer), ScanSpec(trainer.name, images=request.images)
    syntax, ignored = frontend.SYNTAX, list(request.earlier_options)
    options = list(request.options)
    if syntax.repeats_option_flag:
        options, ignored = ignored + options, []
    spec.command = parse_trainer_words(config.path, options, request.words, trainer.name, syntax)
    frontend.load(config, spec)
    if syntax.device_flag and request.device:
        spec.command = spec.command.with_flags({syntax.device_flag: [request.device]})
    launch = spec.command.launch
    if launch.is_supervised or "memsafe" in config.values or "memsafe_hook" in config.values:
        try:
            spec.settings = Settings.of(config.values.get("memsafe"), launch.settings)
        except MemSafeError as error:
            raise MemSafeError(f"{config.path}: {error}") from None
    describe(trainer, config, spec, request.splits)
    if ignored:
        message = f"The trainer keeps only the last {syntax.option_flags[0]}, so it ignores {' '.join(ignored)}."
        joined = replace(spec, command=replace(spec.command, options=ignored))
        spec.add_finding(Code.IGNORED_SETTING, Severity.WARNING, message, joined.fix_with(*spec.command.options))
    return spec


def describe(trainer: Trainer, config: Config, spec: ScanSpec, splits: Sequence[str]) -> ScanSpec:
    """Complete a spec from a merged config, which may be that of a running trainer."""
    _frontend_of(trainer).describe(config, spec, splits)
    if not spec.splits:
        reasons = " ".join(finding.message for finding in spec.findings if finding.code == Code.UNSUPPORTED)
        known = names_of(each for each in TRAINERS if each.frontend)
        reasons = reasons or f"it names no {' or '.join(splits)} data set of {known}."
        raise MemSafeError(f"{config.path}: {reasons} Its images can be scanned with: paddle-memsafe scan --images DIR")
    if not spec.images:
        spec.not_examined += [f"the {name} data set" for name in (Phase.TRAIN, Phase.EVAL) if name not in splits]
    return spec
