"""The frontend for PaddleOCR, and for the configs that PaddleX writes for it."""

from __future__ import annotations

from ....scan.command import Syntax
from ....scan.config import Config, parse_options
from ....scan.frontends.encodings import check_config_encodings
from ....scan.spec import ScanSpec
from .datasets import describe

__all__ = ["SYNTAX", "describe", "load", "recognises"]

SYNTAX = Syntax({"-p": 1, "--profiler_options": 1})


def recognises(config: Config) -> bool:
    return "Global" in config.values or "Architecture" in config.values


def load(config: Config, spec: ScanSpec) -> None:
    """A dotted `-o` word replaces the value at its key. A mapping given for a whole section updates that section."""
    for _, (*parents, last), value in parse_options(spec.command.options):
        holder = config.values
        for key in parents:
            if not isinstance(holder.get(key), dict):
                holder[key] = {}
            holder = holder[key]
        updates_section = not parents and isinstance(value, dict) and isinstance(holder.get(last), dict)
        holder[last] = {**holder[last], **value} if updates_section else value
    check_config_encodings(config, spec, readable=["utf-8", "utf-16"])
