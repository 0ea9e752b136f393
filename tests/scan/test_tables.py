"""PaddleOCR's table configs and labels."""

import json
from pathlib import Path

import pytest

from paddle_memsafe.cli import main
from tests.support.images import claiming
from tests.support.reports import as_json, codes, only

CONFIG = """
Global: {max_text_length: 8}
Architecture: {model_type: table}
Eval:
  dataset:
    name: PubTabDataSet
    data_dir: .
    label_file_list: [t.jsonl]
    transforms:
      - TableLabelEncode: {merge_no_span_structure: true, loc_reg_num: 4, max_text_length: 500}
      - ResizeTableImage: {max_len: 488}
"""


def table(name="t.jpg", cells=1, listed=None, box=(1, 1, 9, 9)):
    structure = {"tokens": ["<tr>", *["<td>", "</td>"] * cells, "</tr>"]}
    return {
        "filename": name,
        "html": {"structure": structure, "cells": [{"tokens": ["7"], "bbox": box}] * (listed or cells)},
    }


@pytest.fixture
def scan():
    Path("job.yml").write_text(CONFIG)
    Path("t.jpg").write_bytes(claiming((48, 64)))

    def run(*lines):
        Path("t.jsonl").write_text("\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines))
        return as_json("scan", "-c", "job.yml", "--budget", "8GiB")

    return run


def test_bad_tables_are_named(scan):
    output = scan(
        table(cells=4), table(cells=5), table(cells=2, listed=1), table(box=[1] * 8), table("no.jpg"), "{", "3"
    )
    found = {finding["line"]: finding["message"] for finding in output["findings"]}
    said = {2: "needs 9 tokens", 3: "only 1 are listed", 4: "8 numbers", 5: "no such file", 6: "JSON", 7: "laid out"}
    assert found.keys() == said.keys()
    assert all(words in found[line] for line, words in said.items())


@pytest.mark.parametrize("text", [json.dumps(table(), indent=1), json.dumps([table()])])
def test_one_json_document_is_one_finding(scan, text):
    assert "a table from each line" in only(scan(text), "bad-label")["message"]


def test_mend_leaves_out_only_the_bad_table(scan):
    assert codes(scan(table(), table("no.jpg"))) == ["missing-file"]
    assert main(["mend", "--images", ".", "--labels", "t.jsonl"]) == 0
    assert Path("t.mended.jsonl").read_text() == json.dumps(table()) + "\n"
