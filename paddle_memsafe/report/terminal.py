"""A page as terminal text. Everything goes through `Text`, so that no file name is read as markup."""

from __future__ import annotations

import textwrap
from dataclasses import replace

from rich.console import Console
from rich.text import Text

from ..log import printable
from ..sizes import format_bytes
from .page import Page

__all__ = ["show"]

_COLOURS = {"error": "bold red", "warning": "bold yellow", "info": "bold green"}
_SHOWN = 5


def show(page: Page, console: Console, hides_secrets: bool) -> None:
    """A scan can have a million findings, so secrets are sought only in the few that are shown."""

    def line(*parts: tuple[str, str]) -> None:
        encodable = ((printable(text).encode(console.encoding, "backslashreplace"), style) for text, style in parts)
        console.print(
            Text.assemble(*((raw.decode(console.encoding), style) for raw, style in encodable)), soft_wrap=True
        )

    groups, severity = page.groups(), page.severity
    if hides_secrets:
        page = replace(page, findings=()).masked()
    line((page.title, "bold"))
    width = max((len(label) for label, _ in page.facts), default=0)
    for label, value in page.facts:
        line((f"  {label:{width}}  ", "dim"), (value, ""))
    for group in groups:
        shown = [finding.masked() if hides_secrets else finding for finding in group[:_SHOWN]]
        worst = shown[0]
        count = f" ({len(group):,})" if len(group) > 1 else ""
        line()
        line((f"{worst.severity} {worst.code}{count}", _COLOURS[worst.severity]))
        for finding in shown:
            if finding.sample is not None:
                size = f"  {format_bytes(finding.bytes)}" if finding.bytes and len(group) > 1 else ""
                line((f"  {finding.sample}", "bold"), (size, ""))
            if finding is worst or finding.sample is None or not finding.bytes:
                wrapped = textwrap.fill(
                    finding.message,
                    max(60, min(console.width, 120) - 4),
                    break_long_words=False,
                    break_on_hyphens=False,
                )
                line((textwrap.indent(wrapped, "    "), ""))
        for rank, suspect in enumerate(worst.suspects, 1):
            line((f"    {rank}. {suspect.reason}", ""))
            line(("       Check: ", "dim"), (suspect.check, ""))
        if len(group) > _SHOWN:
            line((f"  and {len(group) - _SHOWN:,} more; --json lists them all", "dim"))
        for fix in list(dict.fromkeys(finding.fix for finding in shown))[: 1 if worst.bytes else _SHOWN]:
            line(("  Fix: ", "bold"), (fix.replace("\n", "\n       "), ""))  # never wrapped, so that it can be pasted
    line()
    line((page.verdict, _COLOURS[severity]))
