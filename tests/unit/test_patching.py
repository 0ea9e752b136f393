import _imp
import functools
import importlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from paddle_memsafe import disable
from paddle_memsafe.runtime import Patch, current
from paddle_memsafe.runtime.rewiring import with_globals


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/__init__.py").write_text("")
    (tmp_path / "toy/a.py").write_text("def f(x):\n    return abs(x)\n")
    (tmp_path / "toy/b.py").write_text("from .a import f\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("toy", "toy.a", "toy.b", "mine"):
        sys.modules.pop(name, None)


def add_one(stock, x):
    return stock(x) + 1


@pytest.mark.parametrize("imported_first", [True, False])
def test_idempotent_and_reversible_with_copies(imported_first):
    if imported_first:
        importlib.import_module("toy.b")
    current().patcher.install([Patch("toy.a", "f", "x", add_one, "f")] * 2)
    module = importlib.import_module("toy.b")
    held = module.f
    assert module.f(1) == 2
    disable()
    assert module.f(1) == held(1) == 1
    assert not hasattr(module.f, "__wrapped__")


@pytest.mark.parametrize(("is_entry_point", "result"), [(True, 2), (False, 1)])
def test_an_entry_point_that_a_users_module_has_imported(tmp_path, is_entry_point, result):
    (tmp_path / "mine.py").write_text("from toy.b import f, f as renamed\n")
    mine = importlib.import_module("mine")
    stock = mine.f
    current().patcher.install([Patch("toy.a", "f", "x", add_one, "f", is_entry_point=is_entry_point)])
    assert mine.f(1) == mine.renamed(1) == result
    disable()
    assert mine.f is mine.renamed is stock


@pytest.mark.parametrize(("target", "parameters", "uses"), [("f", "x y", ""), ("f", "x", "min"), ("g", "x", "")])
def test_unknown_code_is_left_alone_with_one_warning(capsys, target, parameters, uses):
    current().patcher.install([Patch("toy.a", target, parameters, add_one, "the thing", uses=uses)])
    assert importlib.import_module("toy.a").f(1) == 1
    assert capsys.readouterr().err.count("Unprotected: the thing") == 1


FACTOR = 1


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


def test_with_globals_keeps_decorators_and_defaults():
    @doubled
    @doubled
    def scaled(x=3, *, offset=100):
        return x * FACTOR + offset

    assert with_globals(scaled, FACTOR=10)() == 4 * 130
    assert scaled() == 4 * 103


def test_a_decorator_that_cannot_be_copied_refuses_the_patch(capsys):
    module = importlib.import_module("toy.a")

    @functools.wraps(module.f)
    def negated(x, function=module.f):  # holds its function in a default, not in a closure
        return -function(x)

    module.f = negated
    current().patcher.install([Patch("toy.a", "f", "x", lambda stock, x: with_globals(stock, abs=str)(x), "the thing")])
    assert module.f(5) == module.f(5) == -5
    assert capsys.readouterr().err.count("Unprotected: the thing") == 1


def add_ten(stock, x):
    return stock(x) + 10


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_patches_on_one_function_come_off_in_any_order(order):
    module = importlib.import_module("toy.b")
    stock, patches = module.f, [Patch("toy.a", "f", "x", wrapper, "f") for wrapper in (add_one, add_ten)]
    current().patcher.install(patches)
    assert module.f(0) == 11
    current().patcher.remove(patches[order[0]])
    assert module.f(0) == (10, 1)[order[0]]
    current().patcher.remove(patches[order[1]])
    assert module.f is sys.modules["toy.a"].f is stock


def test_a_patch_under_someone_elses_stops_working():
    module = importlib.import_module("toy.a")
    current().patcher.install([Patch("toy.a", "f", "x", add_one, "f")])
    module.f = doubled(module.f)
    disable()
    assert module.f(5) == 10


def test_patches_inside_a_model_are_suspended_only_in_the_thread_that_asks():
    module, patcher = importlib.import_module("toy.a"), current().patcher
    patcher.install([Patch("toy.a", "f", "x", add_one, "f", in_model=True)])
    with ThreadPoolExecutor(1) as other, patcher.model_patches_suspended():
        with patcher.model_patches_suspended():
            assert module.f(0) == 0
        assert (module.f(0), other.submit(module.f, 0).result()) == (0, 1)
    assert module.f(0) == 1


def alternatives(*targets):
    return [Patch(*target.rsplit(".", 1), "x", add_one, "the thing", one_of="f") for target in targets]


@pytest.mark.parametrize("imported_first", [True, False])
@pytest.mark.parametrize(
    ("targets", "warnings"),
    [(("toy.a.old", "toy.a.f"), 0), (("toy.a.f", "toy.a.new"), 0), (("toy.a.old", "toy.a.new"), 1)],
)
def test_one_of_the_alternatives_must_apply(capsys, imported_first, targets, warnings):
    if imported_first:
        importlib.import_module("toy.a")
    current().patcher.install(alternatives(*targets))
    assert importlib.import_module("toy.a").f(1) == 2 - warnings
    assert capsys.readouterr().err.count("Unprotected: the thing") == warnings == len(current().patcher.refused())


def test_an_alternative_in_another_imported_module_counts(capsys):
    importlib.import_module("toy.b")
    current().patcher.install(alternatives("toy.a.old", "toy.b.f"))
    assert (sys.modules["toy.b"].f(1), capsys.readouterr().err) == (2, "")


@pytest.mark.parametrize(("module", "optional", "warnings"), [("a", False, 0), ("c", False, 1), ("c", True, 0)])
def test_a_module_that_its_package_has_lost(capsys, module, optional, warnings):
    current().patcher.install([Patch(f"toy.{module}", "f", "x", add_one, "f", optional=optional)], within="toy")
    importlib.import_module("toy")
    assert capsys.readouterr().err.count("does not exist here") == warnings
    assert "toy.a" not in sys.modules


@pytest.mark.parametrize(("other", "warnings"), [("toy.a.f", 0), ("toy.a.g", 1), ("toy.d.f", 1)])
def test_alternatives_of_which_one_has_no_module(capsys, other, warnings):
    current().patcher.install(alternatives("toy.c.f", other), within="toy")
    importlib.import_module("toy.a")
    assert capsys.readouterr().err.count("Unprotected: the thing") == warnings


def test_a_target_that_cannot_be_replaced_does_not_break_the_import(tmp_path, capsys):
    frozen = "class Frozen(type):\n    def __setattr__(*args): raise TypeError('no')\n"
    (tmp_path / "toy/b.py").write_text(frozen + "class B(metaclass=Frozen):\n    def f(x): return 5\n")
    current().patcher.install([Patch("toy.b", "B.f", "x", add_one, "the thing")])
    assert importlib.import_module("toy.b").B().f() == 5
    assert capsys.readouterr().err.count("Unprotected: the thing") == 1


def test_an_action_runs_once_before_the_import():
    seen = []
    current().patcher.imports.before_import("toy.a", lambda: seen.append(hasattr(sys.modules["toy.a"], "f")))
    importlib.import_module("toy.b")
    assert seen == [False]


def test_an_action_does_not_hold_the_global_import_lock():
    held = []
    current().patcher.imports.before_import("toy.a", lambda: held.append(_imp.lock_held()))
    importlib.import_module("toy.a")
    assert held == [False]


def test_a_function_that_a_script_kept_works_again_in_the_next_runtime():
    patches = [Patch("toy.a", "f", "x", add_one, "f")]
    current().patcher.install(patches)
    kept = importlib.import_module("toy.a").f
    disable()
    current().patcher.install(patches)
    assert kept(0) == sys.modules["toy.a"].f(0) == 1
