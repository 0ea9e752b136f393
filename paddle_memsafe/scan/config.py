"""Reads YAML configs without executing any tag. How files and `-o` words are merged is up to each frontend."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ..errors import MemSafeError
from ..text import TextFile

__all__ = ["Config", "Tagged", "parse_options"]

_LARGEST_FILE = 1 << 20
_DEEPEST = 64
_MAX_NODES = 200_000


@dataclass
class Config:
    values: dict[str, Any]
    path: str = "CONFIG"
    encodings: dict[Path, str] = field(default_factory=dict)
    """Of each file that was read."""
    trainer_root: Path | None = None

    @classmethod
    def from_file(cls, path: str | Path) -> Config:
        """One file, as it stands."""
        config = cls({}, str(path))
        config.values = config.read_file(Path(path))
        return config

    def read_file(self, path: Path) -> dict[str, Any]:
        """The values of a file that belongs to this config."""
        file = TextFile(path, remedy="a config must be saved as UTF-8")
        if path.stat().st_size > _LARGEST_FILE:
            raise MemSafeError(f"{path} is over {_LARGEST_FILE >> 20} MiB, too large for a config")
        try:
            with file.open() as stream:
                values = _parse(stream.read(), path)
        except UnicodeError:
            raise MemSafeError(f"{path} mixes encodings; save it as UTF-8") from None
        if not isinstance(values, dict):
            raise MemSafeError(f"{path} is not a config: it holds no KEY: VALUE lines")
        self.encodings[path] = file.encoding.name
        return values

    def trainer_has(self, file: str, text: str) -> bool | None:
        """Whether a source file of the trainer holds `text`; None if no checkout is here or above the config."""
        for root in [self.trainer_root] if self.trainer_root else [Path(), *Path(self.path).absolute().parents]:
            with suppress(OSError):
                return text.encode() in (root / file).read_bytes()
        return None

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


class Tagged(dict):
    """`!COCODataSet {...}`, read as `{name: COCODataSet, ...}`. To the trainer it is an object, not a mapping."""


def parse_options(words: Sequence[str]) -> list[tuple[str, list[str], Any]]:
    """Each `-o` word, with the parts of its dotted key and its value."""
    parsed = []
    for word in words:
        key, equals, text = word.strip().partition("=")
        if not equals or not key:
            raise MemSafeError(f"-o takes KEY=VALUE, got {word!r}")
        parsed.append((word, key.split("."), _parse(text, f"-o {key}")))
    return parsed


class _Loader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > _DEEPEST:
            raise yaml.YAMLError(f"it nests more than {_DEEPEST} levels deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def _construct_tagged(loader: Any, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return Tagged(loader.construct_mapping(node, deep=True), name=tag.lstrip("!"))
    return loader.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value


_Loader.add_multi_constructor("", _construct_tagged)


def _parse(text: str, name: object) -> Any:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        _check_expansion(root)
        return loader.construct_document(root) if root else None
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MemSafeError(f"{name}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:  # as from `!!int x`
        raise MemSafeError(f"{name}: {' '.join(str(error).split())}") from None


def _check_expansion(root: yaml.Node | None) -> None:
    """Count each alias as often as it is used, which also ends a cycle."""
    pending, count = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        count += 1
        if count + len(pending) > _MAX_NODES or depth > _DEEPEST:
            raise yaml.YAMLError(f"its aliases expand to over {_MAX_NODES:,} values or {_DEEPEST} levels")
        if isinstance(node, yaml.CollectionNode):
            children = (item if isinstance(item, tuple) else (item,) for item in node.value)
            pending += [(child, depth + 1) for pair in children for child in pair]
