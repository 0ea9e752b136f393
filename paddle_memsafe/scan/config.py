"""Loads a trainer's YAML config as that trainer would, but executes no tag."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ..errors import MemSafeError
from ..text import TextFile

__all__ = ["Config", "load_config"]

_LARGEST_FILE, _DEEPEST, _MOST_NODES, _DEEPEST_BASE, _MOST_FILES = 1 << 20, 64, 200_000, 32, 256


@dataclass
class Config:
    values: dict[str, Any]
    path: str = "CONFIG"
    options: Sequence[str] = ()
    lost_options: list[str] = field(default_factory=list)
    """`-o` words that PaddleDetection's parser drops."""
    habits: dict[Path, list[str]] = field(default_factory=dict)
    trainer_root: Path | None = None

    def trainer_has(self, file: str, text: str) -> bool | None:
        """Whether a source file of the trainer holds `text`; None if no checkout is here or above the config."""
        for root in [self.trainer_root] if self.trainer_root else [Path(), *Path(self.path).absolute().parents]:
            with suppress(OSError):
                return text.encode() in (root / file).read_bytes()
        return None

    @property
    def is_ocr(self) -> bool:
        return "Global" in self.values or "Architecture" in self.values

    def get(self, dotted: str, kind: Any = object, default: Any = None) -> Any:
        """The value at a dotted path, `default` if it is absent or null, and an error if it is of another kind."""
        value: Any = self.values
        for key in dotted.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is None:
            return default
        if kind is int and isinstance(value, str) and value.strip().isdecimal():
            value = int(value[:20])
        if not isinstance(value, kind) or (kind is int and abs(value) > 1 << 31):
            raise MemSafeError(f"{self.path}: {dotted} has the unexpected value {value!r:.80}")
        return value


class _Loader(yaml.SafeLoader):
    """`!COCODataSet {...}` becomes `{name: COCODataSet, ...}`, the spelling that newer configs use."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > _DEEPEST:
            raise yaml.YAMLError(f"it nests more than {_DEEPEST} levels deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Tagged(dict):
    """To the trainer this is an object, so it replaces an earlier value instead of merging with it."""


def _tagged(loader: Any, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return _Tagged(loader.construct_mapping(node, deep=True), name=tag.lstrip("!"))
    return loader.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value


_Loader.add_multi_constructor("", _tagged)


def _parse(text: str, name: object) -> Any:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        pending, count = [(root, 0)], 0
        while pending:  # aliases are counted as often as they are used, which also ends a cycle
            (node, depth), count = pending.pop(), count + 1
            if count + len(pending) > _MOST_NODES or depth > _DEEPEST:
                raise yaml.YAMLError(f"its aliases expand to over {_MOST_NODES:,} values or {_DEEPEST} levels")
            if isinstance(node, yaml.CollectionNode):
                children = (item if isinstance(item, tuple) else (item,) for item in node.value)
                pending += [(child, depth + 1) for pair in children for child in pair]
        return loader.construct_document(root) if root else None
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MemSafeError(f"{name}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:  # as from `!!int x`
        raise MemSafeError(f"{name}: {' '.join(str(error).split())}") from None


def load_config(path: str | Path, options: Sequence[str] = ()) -> Config:
    config = Config({}, str(path), list(options))
    _merge_file(config, Path(path), [], [])
    by_path: dict[tuple[str, ...], tuple[str, Any]] = {}
    for option in options:
        key, equals, text = option.strip().partition("=")
        if not equals or not key:
            raise MemSafeError(f"-o takes KEY=VALUE, got {option!r}")
        keys = tuple(key.split("."))
        if len(keys) > 2 and not config.is_ocr:  # PaddleDetection starts the second level afresh for each word
            for earlier in [other for other in by_path if other[:2] == keys[:2] and other != keys]:
                config.lost_options.append(by_path.pop(earlier)[0])
        by_path[keys] = option, _parse(text, f"-o {key}")
    for keys, (_, value) in by_path.items():
        for key in reversed(keys):
            value = {key: value}
        config.values = _merged(config.values, value)
    return config


def _merge_file(config: Config, path: Path, chain: list[Path], seen: list[Path]) -> None:
    if len(chain) > _DEEPEST_BASE or len(seen) > _MOST_FILES:
        raise MemSafeError(f"{config.path}: _BASE_ goes over {_DEEPEST_BASE} levels deep or {_MOST_FILES} files")
    try:
        source = TextFile(path)
    except MemSafeError as error:
        raise MemSafeError(f"{error} (listed under _BASE_ in {chain[-1]})" if chain else str(error)) from None
    if any(path.samefile(other) for other in chain):
        raise MemSafeError(f"{path} includes itself through _BASE_")
    if path.stat().st_size > _LARGEST_FILE:
        raise MemSafeError(f"{path} is over {_LARGEST_FILE >> 20} MiB, too large for a config")
    with source.open() as file:
        values = _parse(file.read(), path)
    if not isinstance(values, dict):
        raise MemSafeError(f"{path} is not a config: it holds no KEY: VALUE lines")
    seen.append(path)
    config.habits[path] = list(source.habits)
    bases = values.pop("_BASE_", None) or []
    if not isinstance(bases, list) or not all(isinstance(base, str) for base in bases):
        raise MemSafeError(f"{path}: _BASE_ must be a list of paths")
    for base in bases:
        _merge_file(config, path.parent / os.path.expanduser(base.replace("\0", "")), [*chain, path], seen)
    config.values = _merged(config.values, values)


def _merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    merged = dict(old)
    for key, value in new.items():
        both = isinstance(old.get(key), dict) and type(value) is dict
        merged[key] = _merged(old[key], value) if both else value
    return merged
