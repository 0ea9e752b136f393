"""Imports point one way, and only `integrations` knows the trainers."""

import ast
import graphlib
from pathlib import Path

import pytest

import paddle_memsafe
from paddle_memsafe.trainers import TRAINERS
from tests.support.process import CLI, ROOT, python

PACKAGE = Path(paddle_memsafe.__file__).parent
BASICS = ["terms", "errors", "shell", "masking", "log", "sizes", "words", "text", "traces"]
SHARED = [*BASICS, "shortages", "findings", "settings", "pricing", "input_costs", "trainers"]
PARTS = ["records", "masks", "probes", "guards", "scan", "diagnose", "report", "monitor", "runtime", "integrations"]
ORDER = [*SHARED, *PARTS, "callback", "cli", "__main__", "__init__"]


def imports(path):
    package = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) + 1 - node.level]] if node.level else []
            yield from (base + (node.module.split(".") if node.module else []) + [alias.name] for alias in node.names)


def layer_of(parts):
    """A trainer's frontend lies beside the rest of what is known of it, and belongs to `scan`."""
    return "scan" if parts[0] == "trainers" and list(parts[2:3]) == ["frontend"] else parts[0]


def layer_of_file(path):
    return layer_of(path.relative_to(PACKAGE).with_suffix("").parts)


@pytest.mark.parametrize("layer", ORDER)
def test_import_direction(layer):
    paths = [path for path in PACKAGE.rglob("*.py") if layer_of_file(path) == layer]
    assert paths
    for path in paths:
        for top, *rest in imports(path):
            if top == "paddle_memsafe" and rest and rest != ["__version__"]:
                assert ORDER.index(layer_of(rest)) <= ORDER.index(layer), f"{path.name} imports {rest}"
            assert top not in {"paddle", *(trainer.package for trainer in TRAINERS)} or layer in (
                "integrations",
                "callback",
            )


def test_every_layer_is_listed():
    assert set(map(layer_of_file, PACKAGE.rglob("*.py"))) == set(ORDER)


def test_no_imports_form_a_circle():
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    paths = {path.relative_to(PACKAGE.parent).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}
    modules = {parts[:-1] if parts[-1] == "__init__" else parts: path for parts, path in paths.items()}
    graph = {}
    for module, path in modules.items():
        names = [tuple(name) for name in imports(path) if name[-1] != "__version__"]
        graph[module] = {name if name in modules else name[:-1] for name in names} - {module}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # a CycleError names the circle
    assert order.index(("paddle_memsafe", "runtime", "core")) < order.index(("paddle_memsafe", "runtime", "loop"))


def test_only_guards_interpret_the_oversize_mode():
    def names_a_mode(path):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        return any(isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "Oversize" for node in nodes)

    assert {layer_of_file(path) for path in PACKAGE.rglob("*.py") if names_a_mode(path)} == {"guards", "settings"}


def test_unit_tests_need_no_paddle():
    blocked = "import sys, pytest; sys.modules['paddle'] = None; sys.exit(pytest.main(['-q', 'tests/unit']))"
    run = python("-c", blocked, cwd=ROOT)
    assert run.status == 0, run.out


def test_enabling_loads_no_numpy():
    code = "import sys, paddle_memsafe; paddle_memsafe.enable(); print('RESULT', int('numpy' in sys.modules))"
    assert python("-c", code).result == 0


def test_help_loads_nothing_heavy():
    run = python("-X", "importtime", *CLI, "--help")
    assert "explain" in run.out
    assert not {"numpy", "paddle", "rich", "yaml", "psutil"} & {
        line.split("|")[-1].strip() for line in run.err.splitlines()
    }


def test_the_wheels_example_configs_are_those_in_configs():
    def contents(folder):
        return {path.name: path.read_text() for path in folder.glob("*.yml")}

    assert contents(PACKAGE / "examples") == contents(ROOT / "configs") != {}


def test_diagnosis_knows_trainers_only_through_the_registry():
    folders = {path.parent.name for path in PACKAGE.glob("trainers/*/__init__.py")}
    for path in [*PACKAGE.glob("diagnose/*.py"), *PACKAGE.glob("monitor/*.py")]:
        assert not folders & {part for parts in imports(path) for part in parts}, path.name
