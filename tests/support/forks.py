"""Forks of the trainers' real functions, made from their installed source."""

import inspect
import textwrap


def forked(function, old, new):
    """A copy of `function`, in the same module, with the last `old` in its source replaced by `new`."""
    before, found, after = textwrap.dedent(inspect.getsource(function)).rpartition(old)
    assert found, f"{function.__qualname__} has no {old!r}"
    defined = {}
    exec(before + new + after, function.__globals__, defined)
    return defined[function.__name__]


def fork(monkeypatch, owner, name, old, new):
    """Replace a function of a class or a module by such a copy."""
    monkeypatch.setattr(owner, name, forked(vars(owner)[name], old, new))
