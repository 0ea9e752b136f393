"""Finds out whether the code that has called PaddleSeg's inference will ever read the logits that it returns."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from types import CodeType, FrameType

__all__ = ["caller_ignores_logits"]

_INFERENCES = ("inference", "aug_inference")
_READERS_OF_ANY_VARIABLE = {"locals", "vars", "eval", "exec"}
_UNCHANGING = (bool, int, str, type(None))  # an empty list may have been filled by the time of its `if`
_OWN_PACKAGE = __name__.partition(".")[0]


def caller_ignores_logits() -> bool:
    """True only if its source shows that. Stock `evaluate` reads them under `if auc_roc:` alone, and `predict` never."""
    frame: FrameType | None = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == _OWN_PACKAGE:
        frame = frame.f_back
    switches = _switches_that_read_logits(frame.f_code, frame.f_lineno) if frame else None
    if frame is None or switches is None:
        return False
    values = [frame.f_locals.get(name, True) for name in switches]
    return all(isinstance(value, _UNCHANGING) and not value for value in values)


@functools.cache
def _switches_that_read_logits(code: CodeType, line: int) -> frozenset[str] | None:
    """The parameters of a function under whose `if` it reads the logits. None if it may read them anywhere else.

    `line` is that of the call which is being made.
    """
    if not code.co_flags & inspect.CO_NEWLOCALS:  # any code can read a module's variables
        return None
    try:
        source, first_line = inspect.getsourcelines(code)
        nodes = list(ast.walk(ast.parse(textwrap.dedent("".join(source)))))
    except (OSError, SyntaxError):
        return None
    calls = [node for node in nodes if isinstance(node, ast.Call) and _is_inference(node)]
    assignments = [node for node in nodes if isinstance(node, ast.Assign) and node.value in calls]
    statements = _simple_statements_on(line - first_line + 1, nodes)
    if not statements or not statements.issubset(assignments):
        return None  # it may be called by another name
    names = [_second_target(assignment) for assignment in assignments]
    own_variables = {*code.co_varnames, *code.co_cellvars}
    if len(names) != len(calls) or not own_variables.issuperset(names):
        return None
    variables = [node for node in nodes if isinstance(node, ast.Name)]
    if any(node.id in _READERS_OF_ANY_VARIABLE for node in variables):
        return None
    reads: set[ast.AST] = {node for node in variables if node.id in names and isinstance(node.ctx, ast.Load)}
    reads.update(
        node.target for node in nodes if isinstance(node, ast.AugAssign) and getattr(node.target, "id", "") in names
    )
    assigned = {node.id for node in variables if isinstance(node.ctx, ast.Store)}
    switches = set()
    for node in nodes:
        if isinstance(node, ast.If) and isinstance(node.test, ast.Name) and node.test.id in _parameters(code):
            inside = reads.intersection(inner for statement in node.body for inner in ast.walk(statement))
            if inside and (node.test.id not in assigned or _is_set_only_under_itself(node.test.id, nodes)):
                switches.add(node.test.id)
                reads -= inside
    return None if reads else frozenset(switches)


def _simple_statements_on(line: int, nodes: list[ast.AST]) -> set[ast.stmt]:
    statements = [node for node in nodes if isinstance(node, ast.stmt) and not hasattr(node, "body")]
    return {node for node in statements if node.lineno <= line <= (node.end_lineno or 0)}


def _is_inference(call: ast.Call) -> bool:
    return getattr(call.func, "attr", getattr(call.func, "id", "")) in _INFERENCES


def _second_target(assignment: ast.Assign) -> str:
    """The `b` of `a, b = ...`, or an empty string."""
    target, *others = assignment.targets
    is_pair = not others and isinstance(target, ast.Tuple) and len(target.elts) == 2
    return str(getattr(target.elts[1], "id", "")) if is_pair and isinstance(target, ast.Tuple) else ""


def _parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _is_set_only_under_itself(name: str, nodes: list[ast.AST]) -> bool:
    """Then a switch that is off stays off. `evaluate` stores its score in `auc_roc`, under `if auc_roc:`."""
    stores = {node for node in nodes if isinstance(node, ast.Name) and node.id == name}
    stores = {node for node in stores if isinstance(node.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, ast.If) and getattr(node.test, "id", "") == name:
            stores.difference_update(inner for statement in node.body for inner in ast.walk(statement))
    return not stores
