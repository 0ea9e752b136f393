import functools
import importlib
import sys

import paddle
import pytest

from paddle_memsafe.integrations import patching
from paddle_memsafe.integrations.patching import Patch
from tests.support.process import python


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


FACTOR = 1


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@pytest.mark.trainer
def test_with_globals_keeps_decorators_and_defaults():
    @paddle.no_grad()
    def gradients_are_on():
        return paddle.is_grad_enabled(), FACTOR

    @doubled
    @doubled
    def scaled(x=3, *, offset=100):
        return x * FACTOR + offset

    assert patching.with_globals(gradients_are_on, FACTOR=10)() == (False, 10)
    assert patching.with_globals(scaled, FACTOR=10)() == 4 * 130
    assert (gradients_are_on(), scaled()) == ((False, 1), 4 * 103)


def test_a_decorator_that_cannot_be_copied_refuses_the_patch(capsys):
    module = importlib.import_module("toy.a")

    @functools.wraps(module.f)
    def negated(x, function=module.f):  # holds its function in a default, not in a closure
        return -function(x)

    module.f = negated
    patching.install([Patch("toy.a", "f", "x", lambda stock, x: patching.with_globals(stock, abs=str)(x), "the thing")])
    assert module.f(5) == module.f(5) == -5
    assert capsys.readouterr().err.count("Unprotected: the thing") == 1


def test_enabling_loads_no_numpy():
    code = "import sys, paddle_memsafe; paddle_memsafe.enable(); print('RESULT', int('numpy' in sys.modules))"
    assert python("-c", code).result == 0
