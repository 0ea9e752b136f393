"""The fixes that `scan` prints on Windows."""

import json
import locale
from pathlib import Path
from types import SimpleNamespace

import pytest

from paddle_memsafe import shell
from tests.support.process import SUPPORT
from tests.support.reports import as_json, codes, only
from tests.support.shapes import write_shapes


@pytest.fixture(autouse=True)
def in_powershell(monkeypatch):
    monkeypatch.setattr(shell, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(shell, "shell_among", lambda ancestors: shell.Shell.POWERSHELL)
    monkeypatch.setattr(locale, "getpreferredencoding", lambda do_setlocale=True: "gbk")
    shell.own_shell.cache_clear()
    yield
    shell.own_shell.cache_clear()


def write_project(encoding):
    write_shapes(Path("训练数据"), [(64, 96)] * 2)
    config = (SUPPORT / "tiny_mask_rcnn.yml").read_text().replace("data/train", "训练数据")
    Path("my model.yml").write_bytes(f"# 这是一个配置文件，用于训练模型和评估模型的精度\n{config}".encode(encoding))


def test_mending_and_training_are_one_line():
    write_project("gbk")
    Path("训练数据/img/0.jpg").write_text("no image")
    page = as_json("scan", "CARDS=0,1", "python", "t.py", "-c", "my model.yml", "--split", "train", "-o", "a=[1,2]")
    fix = only(page, "unreadable-image")["fix"]
    assert fix.startswith('paddle-memsafe mend --images "训练数据/img"')
    assert '; if ($LASTEXITCODE -eq 0) { $env:CARDS="0,1"; python t.py -c "my model.yml" -o "a=[1,2]" ' in fix
    assert "bad-config" not in codes(page)


@pytest.mark.parametrize(("encoding", "start"), [("utf-8", '$env:PYTHONUTF8="1"; python'), ("utf-16", "python -c")])
def test_a_config_that_the_code_page_garbles(encoding, start):
    write_project(encoding)
    assert only(as_json("scan", "-c", "my model.yml", "--split", "train"), "bad-config")["fix"].startswith(start)


def write_labels(encoding):
    write_project("gbk")
    Path("my model.yml").write_bytes(
        Path("my model.yml").read_bytes().decode("gbk").replace("训练数据", "d").encode("gbk")
    )
    (labels,) = Path("训练数据").rename("d").glob("*.json")
    values = {**json.loads(labels.read_text()), "info": "这是一个用于训练模型和评估模型精度的数据集"}
    labels.write_bytes(json.dumps(values, ensure_ascii=False).encode(encoding))


def test_labels_in_the_code_page_are_sound():
    write_labels("gbk")
    assert "bad-label" not in codes(as_json("scan", "-c", "my model.yml", "--split", "train"))
    assert "bad-label" in codes(
        as_json("scan", "PYTHONUTF8=1", "python", "t.py", "-c", "my model.yml", "--split", "train")
    )


def test_utf8_labels_need_utf8_mode():
    write_labels("utf-8")
    finding = only(as_json("scan", "-c", "my model.yml", "--split", "train"), "bad-label")
    assert "code page" in finding["message"] and finding["fix"].startswith('$env:PYTHONUTF8="1"; python')
    page = as_json("scan", "PYTHONUTF8=1", "python", "t.py", "-c", "my model.yml", "--split", "train")
    assert "bad-label" not in codes(page)
