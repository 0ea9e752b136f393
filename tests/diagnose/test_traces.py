"""A live error gives its facts directly, and its printed traceback gives the same."""

import traceback

import pytest

from paddle_memsafe import BudgetError
from paddle_memsafe.diagnose.evidence import Evidence
from paddle_memsafe.diagnose.logged_errors import logged_trace
from paddle_memsafe.guards.retry import __name__ as guard_module
from paddle_memsafe.monitor.live_errors import trace_of
from paddle_memsafe.shortages import shortage_of
from paddle_memsafe.terms import Refusal


def raised(error, file, module="user"):
    with pytest.raises(type(error)) as caught:
        exec(compile("def step():\n    raise error\nstep()", file, "exec"), {"__name__": module, "error": error})
    return caught.value


def places(trace):
    return [(frame.file, frame.function, frame.own_module) for frame in trace.frames if frame.function]


def test_a_printed_traceback_gives_the_frames_of_the_live_error():
    error = raised(MemoryError(), "/lib/paddle_memsafe/guards/retry.py", guard_module)
    error.__cause__ = raised(OSError('in a worker: File "reader.py", line 3, in __getitem__'), "C:\\ppdet\\a.py")
    printed = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    assert places(trace_of(error)) == places(logged_trace(printed))
    assert ("reader.py", "__getitem__", "") in places(trace_of(error))
    assert Evidence(shortage_of(error), trace_of(error)).failed_inside_a_guard


def test_a_folder_with_our_name_is_no_guard():
    error = raised(MemoryError(), "/home/me/paddle_memsafe/guards/mine.py")
    assert not Evidence(shortage_of(error), trace_of(error)).failed_inside_a_guard


def test_the_words_of_a_live_refusal_decide_nothing():
    error = raised(BudgetError("paddleseg/dense masks.png is too large", refusal=Refusal.NOT_ALLOWED), "mine.py")
    evidence = Evidence(shortage_of(error), trace_of(error))
    assert (evidence.shortage.refusal, evidence.program.is_guarded) == (Refusal.NOT_ALLOWED, False)
