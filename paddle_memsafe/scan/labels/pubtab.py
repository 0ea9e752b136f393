"""PaddleOCR's table labels, in the format of PubTabNet: a JSON object on each line."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from .sample import BAD_ENTRY, Sample, Source, TableRules, reason_for
from .text_lists import label_lines

__all__ = ["pubtab_samples"]

_CELL_STARTS = ("<td>", "<td", "<td></td>")
_START_AND_END = 2  # tokens that PaddleOCR adds
_ONE_A_LINE = "Write each table as one JSON object on a line of its own, with no brackets or commas between tables."


def pubtab_samples(source: Source) -> Iterator[Sample]:
    for index, (number, text, _) in enumerate(label_lines(source.text, source.quirks)):
        if index == 0 and (text.strip() == "{" or text.lstrip().startswith("[")):
            problem = "this file is one JSON document, but PaddleOCR reads a table from each line, so it loads none"
            yield Sample(None, number, problem=problem, advice=_ONE_A_LINE)
            return
        sample = Sample(None, number)
        try:
            _read_table(json.loads(text), sample, source.table_rules)
        except json.JSONDecodeError as error:
            sample.problem = f"the line is not valid JSON ({error.msg} at character {error.pos + 1})"
        except BAD_ENTRY as error:
            sample.problem = reason_for(error)
        yield sample


def _read_table(table: Any, sample: Sample, rules: TableRules) -> None:
    if not isinstance(table["filename"], str):
        raise ValueError("its filename is not text")
    sample.name = table["filename"]
    cells, tokens = table["html"]["cells"], table["html"]["structure"]["tokens"]
    if not isinstance(cells, list) or not isinstance(tokens, list) or not all(isinstance(one, str) for one in tokens):
        raise ValueError("its cells and its structure's tokens must be lists, and each token must be text")
    starts = sum(token in _CELL_STARTS for token in tokens)
    if starts > len(cells):
        raise ValueError(f"its structure has {starts:,} cells, but only {len(cells):,} are listed")
    for cell in cells[:starts]:
        if "bbox" in cell and cell["tokens"]:
            count = _count_numbers(cell["bbox"])
            if rules.box_numbers not in (None, count):
                sample.advice = "Give each box as many numbers as loc_reg_num, or change loc_reg_num and box_format."
                raise ValueError(f"a cell's box has {count} numbers, but loc_reg_num is {rules.box_numbers}")
    length = sum(map(bool, tokens)) - rules.merges_cells * tokens.count("<td>") + _START_AND_END
    if not tokens:
        sample.problem = "its structure is empty, so PaddleOCR silently uses another sample in its place"
        sample.tolerated = True
    elif rules.max_tokens is not None and length > rules.max_tokens:
        sample.problem = (
            f"its structure needs {length:,} tokens, but max_text_length is {rules.max_tokens:,}, "
            "so PaddleOCR silently uses another sample in its place"
        )
        sample.tolerated, sample.advice = True, "Raise max_text_length everywhere in the config, or split the table."


def _count_numbers(box: Any) -> int:
    """The numbers may be in nested lists, as points are."""
    if isinstance(box, list):
        return sum(map(_count_numbers, box))
    try:
        float(box)
    except (TypeError, ValueError):
        raise ValueError(f"a cell's box holds {box!r:.40}, which is not a number") from None
    return 1
