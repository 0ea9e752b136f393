import importlib
import sys

import pytest

from paddle_memsafe.integrations import patching
from paddle_memsafe.integrations.patching import Patch


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/__init__.py").write_text("")
    (tmp_path / "toy/a.py").write_text("def f(x):\n    return abs(x)\n")
    (tmp_path / "toy/b.py").write_text("from .a import f\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("toy", "toy.a", "toy.b"):
        sys.modules.pop(name, None)


def add_one(stock, x):
    return stock(x) + 1


@pytest.mark.parametrize("imported_first", [True, False])
def test_idempotent_and_reversible_with_copies(imported_first):
    if imported_first:
        importlib.import_module("toy.b")
    patching.install([Patch("toy.a", "f", "x", add_one, "f")] * 2)
    module = importlib.import_module("toy.b")
    held = module.f
    assert module.f(1) == 2
    patching.uninstall()
    assert module.f(1) == held(1) == 1
    assert not hasattr(module.f, "__wrapped__")


@pytest.mark.parametrize(("target", "parameters", "uses"), [("f", "x y", ""), ("f", "x", "min"), ("g", "x", "")])
def test_unknown_code_is_left_alone_with_one_warning(capsys, target, parameters, uses):
    patching.install([Patch("toy.a", target, parameters, add_one, "the thing", uses=uses)])
    assert importlib.import_module("toy.a").f(1) == 1
    assert capsys.readouterr().err.count("Unprotected: the thing") == 1
