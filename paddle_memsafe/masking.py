"""Keeps passwords, tokens and keys out of records, reports and logs, which people store and pass on.

A secret is known by the name before it, as in `--token X`, `wandb.api_key=X` and `{password: X}`, or by its place in
a URL.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .shell import Shell

__all__ = ["MASK", "masked", "masked_data", "masked_words", "secrets_in"]

MASK = "MASKED"
_OWNERS_OF_KEYS = (
    "api|access|secret|private|auth|app|account|licen[cs]e|subscription|encrypt|encryption|sign|client|service"
    "|wandb|comet|neptune|swanlab|openai|(?<![a-z])(?:hf|aws|oss|bos|s3)"
)
# These say that the value is a number, a switch or a word of a vocabulary, as in `max_token` and `pad_token`.
_HARMLESS_STARTS = ("max", "min", "num", "use", "no", "pad", "eos", "bos", "unk", "cls", "sep", "mask", "start", "end")
_NOT_HARMLESS = "".join(rf"(?<!\b{start}[_-])" for start in _HARMLESS_STARTS) + "(?<!unclosed )"  # of XML
# How the name of a secret ends. `max_tokens`, `tokenizer` and `sort_key` do not end so.
_ENDING = (
    rf"(?:secret|passw(?:or)?d|passphrase|credentials?|(?:{_OWNERS_OF_KEYS})[_.-]?keys?"
    rf"|{_NOT_HARMLESS}(?:token|(?<![a-z0-9])(?:pwd|pass|auth|ak|sk|webhook))"
    r"|authorization|cookie|(?:(?<=[?&])|(?<=amz-)|(?<=goog-))(?:key|sig|signature)|(?<=--)key)"
)
_NOT_SECRET = rf"(?!(?:true|false|none|null|{MASK})(?![^\s'\"]))"
_INSIDE_QUOTES = r"""(?:[^'\n]|'"'"'|'')+"""  # as `Shell.quote` writes a word
_INSIDE_DOUBLE_QUOTES = r"""(?:[^"\n]|""|"%+")+"""
_SHELL_WORD = r"""(?:'[^'\n]*'|"[^"\n]*"|[^\s'"])+"""
# In each pattern, group 1 stays and the rest is the secret.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""((?<!\S)'"?[\w.-]{{0,200}}{_ENDING}=){_NOT_SECRET}{_INSIDE_QUOTES}""",
        rf"""((?<!\S)"[\w.-]{{0,200}}{_ENDING}=){_NOT_SECRET}{_INSIDE_DOUBLE_QUOTES}""",
        rf"((?<!\S)--?[\w.-]{{0,200}}{_ENDING} +)(?!--|-\w\s){_NOT_SECRET}{_SHELL_WORD}",
        rf"""({_ENDING}=){_NOT_SECRET}(?:"[^"\n]+"|'[^'\s][^'\n]*'|[^\s'"]+)""",
        r"""((?:authorization|cookie): *)[^\s'"][^'"\n]*""",  # an HTTP header
        rf"""({_ENDING}"?: *"){_NOT_SECRET}[^"\n]+""",
        rf"""({_ENDING}['"]*: *['"]*){_NOT_SECRET}[^\s'",}}]+""",
        r"""(://[^\s/:'"]{0,200}:)(?![0-9]+/)[^\s'"]{1,500}(?=@)""",  # a password, and not a port
        r"(://)[\w-]{20,500}(?=@)",
    )
]
_MAY_HOLD_ONE = re.compile("token|secret|pass|pwd|cred|key|auth|[as]k[=: '\"]|webhook|cookie|sig|://", re.IGNORECASE)
_FLAG = re.compile(rf"--?[\w.-]*{_ENDING}", re.IGNORECASE)
_ASSIGNMENT = re.compile(rf"(\s*[\w.-]*{_ENDING}=){_NOT_SECRET}(.+)", re.IGNORECASE | re.DOTALL)
_SHORTEST_SOUGHT = 6  # a shorter value would also be found inside numbers and ordinary words


def masked(text: str, known: Collection[str] = ()) -> str:
    """`text` with `MASK` for each secret. The `known` values are masked even where no name stands before them."""
    if _MAY_HOLD_ONE.search(text):
        for pattern in _PATTERNS:
            text = pattern.sub(rf"\g<1>{MASK}", text)
    for secret in known:
        for spelling in (*(shell.quote(secret) for shell in Shell), secret):
            text = text.replace(spelling, MASK)
    return text


def masked_data(value: Any, known: Collection[str] = ()) -> Any:
    """The same for all the text in something that is about to become JSON."""
    if isinstance(value, str):
        return masked(value, known)
    if isinstance(value, Mapping):
        return {key: masked_data(inner, known) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return [masked_data(inner, known) for inner in value]
    return value


def masked_words(words: Sequence[str]) -> list[str]:
    """The same for a command that is still a list of words."""
    result = []
    for word, secret in zip(words, _secret_of_each(words)):
        result.append(word.removesuffix(secret) + MASK if secret else masked(word))
    return result


def secrets_in(words: Sequence[str]) -> list[str]:
    """A command's secrets, the longest first. An error message may repeat one without its name."""
    secrets = {secret for secret in _secret_of_each(words) if len(secret) >= _SHORTEST_SOUGHT}
    return sorted(secrets, key=len, reverse=True)


def _secret_of_each(words: Sequence[str]) -> list[str]:
    """For each word, the secret with which it ends, or an empty string."""
    secrets = []
    for previous, word in zip(["", *words], words):
        if _FLAG.fullmatch(previous) and not re.fullmatch(r"--.*|-\w|true|false", word, re.IGNORECASE):
            secrets.append(word)
        else:
            assignment = _ASSIGNMENT.fullmatch(word)
            secrets.append(assignment[2] if assignment else "")
    return secrets
