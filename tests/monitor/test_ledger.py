"""Which claim's turn it is, and the file that holds the claims."""

import os
import signal
import subprocess
import sys
import time

import pytest

from paddle_memsafe.guards.claims import Claim, is_due
from paddle_memsafe.guards.ledger import Ledger
from tests.support.process import ROOT

FREE = 1000


def step(pid, size, running=False):
    return Claim(pid, 0.0, 0, True, size, 0 if running else None)


def upload(pid, size, running=False):
    return Claim(pid, 0.0, 0, False, size, 0 if running else None)


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        pytest.param([step(1, 400, True), step(2, 400)], True, id="side by side"),
        pytest.param([step(1, 600, True), step(2, 400)], False, id="not both"),
        pytest.param([step(1, None, True), step(2, 1)], False, id="beside one that takes all"),
        pytest.param([step(1, 1, True), step(2, None)], False, id="all, beside a small one"),
        pytest.param([step(1, 1, True), step(3, None), step(2, 1)], False, id="a small one does not overtake"),
        pytest.param([upload(1, 300, True), step(2, None)], True, id="a step never waits for an input"),
        pytest.param([upload(2, 300, True), upload(3, 900), step(2, 5)], True, id="nor behind one"),
        pytest.param([upload(1, 200, True), upload(2, 100)], True, id="inputs within a third"),
        pytest.param([upload(1, 200, True), upload(2, 200)], False, id="inputs beyond a third"),
        pytest.param([upload(2, 950)], True, id="a large input alone"),
        pytest.param([upload(1, 1, True), upload(3, 900), upload(2, 1)], False, id="a small input does not overtake"),
    ],
)
def test_whose_turn_it_is(claims, expected):
    assert is_due(claims[-1], claims, FREE, lambda pid: 0) is expected


def test_what_a_process_has_already_taken_is_not_counted_twice():
    claims = [step(1, 600, True), step(2, 300)]
    assert is_due(claims[-1], claims, FREE - 590, lambda pid: 590)
    assert not is_due(claims[-1], claims, FREE - 590, lambda pid: 0)


HOLD = """
import sys, pathlib
from paddle_memsafe.guards.ledger import Ledger
with Ledger("limit", lambda: 0, True, pathlib.Path(sys.argv[1])).claim(True, None):
    print(flush=True)
    input()
"""


def gets_a_turn(ledger, seconds=0.0):
    try:
        with ledger.claim(True, 1, time.monotonic() + seconds):
            return True
    except TimeoutError:
        return False


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
@pytest.mark.parametrize("ending", ["SIGKILL", "SIGSTOP"])
def test_a_process_that_is_killed_or_suspended_blocks_nobody(tmp_path, ending):
    ledger = Ledger("limit", lambda: FREE, True, tmp_path)
    command = [sys.executable, "-c", HOLD, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT) as holder:
        try:
            holder.stdout.readline()
            assert not gets_a_turn(ledger)
            assert gets_a_turn(Ledger("another limit", lambda: FREE, True, tmp_path))
            assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}
            holder.send_signal(getattr(signal, ending))
            assert gets_a_turn(ledger, seconds=10)
        finally:
            holder.kill()
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.skipif(os.name == "nt", reason="each user has a temporary folder")
def test_a_folder_that_others_can_write_to_is_not_used(tmp_path, capfd):
    folder = tmp_path / f"paddle-memsafe-{os.getuid()}"
    folder.mkdir()
    folder.chmod(0o777)
    assert gets_a_turn(Ledger("limit", lambda: FREE, True, tmp_path))
    assert not list(folder.iterdir())
    assert "cannot take turns" in capfd.readouterr().err
