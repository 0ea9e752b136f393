"""Unit tests: one module at a time, in this process. They need no Paddle and never sleep."""

import time

import pytest


@pytest.fixture(autouse=True)
def _no_sleeping(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("a unit test must not sleep"))
