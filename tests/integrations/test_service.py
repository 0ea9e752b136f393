"""The deployment page's service, with two real workers."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from paddle_memsafe.guards.ledger import Ledger
from paddle_memsafe.sizes import MIB
from tests.support.reports import as_json, only
from tests.support.service import blank_png, documented_app, png_of_text, serving

pytestmark = [pytest.mark.trainer, pytest.mark.slow]


@pytest.fixture
def memory_cap():
    """Each worker sets its own."""


def test_the_documented_service(tmp_path):
    app, receipt = documented_app(), png_of_text((200, 600))
    assert app == documented_app("deployment.zh.md")
    with serving(tmp_path, app.replace("wait=30", "wait=4"), workers=2, limit=1800 * MIB) as server:
        (lines,) = server.post(receipt).json()["pages"]
        assert len(lines) >= 2

        too_large = server.post(blank_png(16000))
        assert (too_large.status_code, "16000x16000" in too_large.text) == (413, True)

        # This process takes all of the container's memory, as a third worker with a large page would.
        ledger = Ledger(f"host {tmp_path / 'cgroup'}", lambda: 0, is_host=True)
        with ledger.claim(is_step=True, size=None), ThreadPoolExecutor(1) as pool:
            assert server.post(receipt).status_code == 503
            lost = pool.submit(server.post, receipt)
            while not ledger.others_wait():
                time.sleep(0.01)
            (victim,) = (claim.pid for claim in ledger._others())
            os.kill(victim, signal.SIGKILL)
            assert lost.exception()
        assert server.post(receipt).json()["pages"] == [lines]

        metrics = server.request("GET", "/metrics").text
        assert re.search(r"^paddle_memsafe_calls_total\{.*\} [1-9]", metrics, re.M)
        report = as_json("report", tmp_path / "memsafe")
    assert str(victim) in only(report, "process-killed")["message"]
