"""The fixes that `scan` prints on Windows."""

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
