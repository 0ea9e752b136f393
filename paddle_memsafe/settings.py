"""The flat `memsafe` block: its keys, defaults and validation."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from .errors import MemSafeError, did_you_mean
from .sizes import format_bytes, parse_bytes
from .terms import Term

__all__ = ["Budget", "Export", "Offload", "Oversize", "Paste", "Preflight", "Settings", "Targets", "parse_assignments"]


class Paste(Term):
    RLE = "rle"
    CHUNK = "chunk"
    CAP = "cap"
    OFF = "off"


class Oversize(Term):
    AUTO = "auto"
    BAND = "band"
    TILE = "tile"
    CAP = "cap"
    ERROR = "error"
    OFF = "off"


class Targets(Term):
    BOUNDED = "bounded"
    OFF = "off"


class Offload(Term):
    AUTO = "auto"
    OFF = "off"


class Export(Term):
    STOCK = "stock"
    SMALL_MASKS = "small-masks"


class Preflight(Term):
    WARN = "warn"
    ERROR = "error"
    OFF = "off"


_CHOICES: dict[str, type[Term]] = {
    "paste": Paste,
    "oversize": Oversize,
    "targets": Targets,
    "preflight": Preflight,
    "export": Export,
    "offload": Offload,
}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_HEADROOM = 0.1  # the share of free memory that `budget: auto` leaves alone


@dataclass(frozen=True)
class Budget:
    """Memory a step may use: a size, a share of the device, or (neither given) what is left less headroom."""

    size: int | None = None
    share: float | None = None

    @classmethod
    def parse(cls, value: object) -> Budget:
        if isinstance(value, Budget):
            return value
        text = str(value).strip()
        if text.lower() == "auto":
            return cls()
        if text.endswith("%"):
            if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]+)?\s*%", text) or not 0 < float(text[:-1]) <= 100:
                raise MemSafeError(f"{text!r} is not a share between 0% and 100%")
            return cls(share=float(text[:-1]) / 100)
        if re.fullmatch(r"0?\.[0-9]+", text) and float(text):
            raise MemSafeError(f"{text!r} needs a unit, as in {100 * float(text):g}% or {text}GiB")
        size = parse_bytes(text)
        if not size:
            raise MemSafeError("a budget of 0 bytes fits nothing")
        return cls(size=size)

    def __str__(self) -> str:
        if self.size is not None:
            return format_bytes(self.size)
        return "auto" if self.share is None else f"{self.share * 100:g}%"

    def resolve(self, total: int, free: int) -> int:
        """The budget in bytes, on a device that has `total` bytes of which `free` are left."""
        if self.size is not None:
            return self.size
        return int(total * self.share if self.share is not None else free * (1 - _HEADROOM))


@dataclass(frozen=True)
class Settings:
    """Validated settings; docs/settings.md describes each."""

    enable: bool = True
    budget: Budget = Budget()
    paste: Paste = Paste.RLE
    oversize: Oversize = Oversize.AUTO
    targets: Targets = Targets.BOUNDED
    no_grad: tuple[str, ...] = ()
    preflight: Preflight = Preflight.WARN
    monitor: bool = True
    log_dir: str | None = None
    export: Export = Export.STOCK
    recompute: bool = False
    offload: Offload = Offload.AUTO
    wait: float | None = None

    @classmethod
    def of(cls, *layers: object) -> Settings:
        """Merge blocks of raw values, later ones winning. A block may also be None, or a bare true or false."""
        values: dict[str, Any] = {}
        for layer in layers:
            if isinstance(layer, bool):
                layer = {"enable": layer}
            if layer is None:
                continue
            if not isinstance(layer, Mapping):
                raise MemSafeError(f"memsafe must be a block of KEY: VALUE lines, not {layer!r}")
            values.update({key: _check(key, value) for key, value in layer.items()})
        return cls(**values)

    def as_text(self) -> dict[str, str]:
        """Each value as a user would type it, apart from where records go."""
        values = {key: ",".join(value) if key == "no_grad" else value for key, value in vars(self).items()}
        del values["log_dir"]
        values["wait"] = "off" if self.wait is None else f"{self.wait:g}"
        return {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in values.items()}

    def is_on(self, key: str) -> bool:
        """Whether the toolkit is enabled, and the setting `key` is not off, false or empty."""
        return self.enable and getattr(self, key) not in ("off", False, ())


def parse_assignments(pairs: Iterable[str]) -> dict[str, str]:
    """Turn `KEY=VALUE` words into a block, and validate it."""
    block = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise MemSafeError(f"expected KEY=VALUE, got {pair!r}")
        block[key.strip().removeprefix("memsafe.")] = value
    Settings.of(block)
    return block


def _check(key: str, value: Any) -> Any:
    keys = [field.name for field in fields(Settings)]
    if key not in keys:
        raise MemSafeError(f"unknown setting {key!r} in memsafe; {did_you_mean(key, keys)}")
    try:
        return _convert(key, value)
    except MemSafeError as error:
        raise MemSafeError(f"memsafe.{key}: {error}") from None


def _convert(key: str, value: Any) -> Any:
    if key == "budget":
        return Budget.parse(value)
    if key == "no_grad":
        return _dotted_names(value)
    if key == "wait":
        return _seconds(value)
    if key == "log_dir":
        if value is not None and (isinstance(value, bool) or not isinstance(value, (str, int, os.PathLike))):
            raise MemSafeError(f"{value!r} is not a path")
        return os.path.expanduser(str(value)) if value not in (None, "") else None
    word = "off" if value is False else str(value).strip().lower()  # YAML reads a bare `off` as false
    if key in _CHOICES:
        if word not in list(_CHOICES[key]):
            raise MemSafeError(f"unknown value {value!r}; {did_you_mean(word, _CHOICES[key])}")
        return _CHOICES[key](word)
    if word not in _BOOLEANS:
        raise MemSafeError(f"unknown value {value!r}; {did_you_mean(word, ['true', 'false'])}")
    return _BOOLEANS[word]


def _seconds(value: Any) -> float | None:
    word = str(value).strip().lower()
    if value is None or value is False or word == "off":
        return None
    if not re.fullmatch(r"([0-9]{1,9}\.?[0-9]*|\.[0-9]+) ?s?", word):
        raise MemSafeError(f"{value!r} is not a number of seconds, such as 30, or off for no limit")
    return float(word.rstrip("s"))


def _dotted_names(value: Any) -> tuple[str, ...]:
    names = re.findall(r"[^\s,\[\]'\"]+", value) if isinstance(value, str) else value or ()
    if not isinstance(names, (list, tuple)):
        raise MemSafeError(f"{value!r} is not a list of dotted names")
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"\w+(\.\w+)+", name):
            raise MemSafeError(f"{name!r} is not a dotted name such as model.roi_head.get_targets")
    return tuple(names)
