"""A service's calls never wait for ever, and are not called too large because other calls are running."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
from PIL import Image

from paddle_memsafe import BudgetError
from paddle_memsafe.guards import ledger as ledger_module
from paddle_memsafe.guards.claims import Claim, to_be_given_back
from paddle_memsafe.guards.ledger import Ledger
from paddle_memsafe.guards.sharing import BudgetGate
from paddle_memsafe.integrations.paddlex import coverage, uploads
from paddle_memsafe.integrations.shared.deployed import queues
from paddle_memsafe.integrations.shared.deployed.turns import lock_of, turn_on
from paddle_memsafe.probes.host import HostMemory
from paddle_memsafe.probes.readings import LimitKind, MemoryLimit
from paddle_memsafe.runtime import settings
from paddle_memsafe.runtime.service import service
from paddle_memsafe.sizes import GIB, MIB
from paddle_memsafe.terms import DeviceKind, Refusal


class Model:
    pass


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    """That of a container with 1 GiB free. No call waits in it."""
    own = Ledger("limit", lambda: GIB, True, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(queues, "host_ledger", lambda: own)
    monkeypatch.setattr(queues, "settings", lambda: replace(settings(), wait=0))
    monkeypatch.setattr(HostMemory, "limit", lambda self: MemoryLimit(2 * GIB, GIB, LimitKind.CONTAINER))
    return own


@contextmanager
def in_another_thread(block):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(block.__enter__).result()
        try:
            yield
        finally:
            pool.submit(block.__exit__, None, None, None).result()


@pytest.mark.parametrize("has_several_devices", [False, True])
def test_a_pipeline_that_waits_for_its_threads_holds_no_claim(ledger, has_several_devices):
    def sample(sampler, inputs):
        yield SimpleNamespace(instances=inputs, input_paths=inputs, page_indexes=[None])

    def predict(pipeline, inputs):
        for _ in uploads._sample(sample, SimpleNamespace(batch_size=1), inputs):
            with ThreadPoolExecutor(1) as pool:
                yield pool.submit(ledger.others_run).result()

    Image.new("RGB", (64, 64)).save("page.png")
    pipeline = SimpleNamespace(_multi_device_inference=has_several_devices)
    results = service().each_result(uploads._predict(predict, pipeline, ["page.png"]))
    assert list(results) == [not has_several_devices]


def test_a_thread_that_holds_a_model_does_not_wait_for_an_input(ledger):
    with in_another_thread(ledger.claim(False, GIB)):
        with turn_on(Model()):
            queues.hold_input(MIB)
        with pytest.raises(BudgetError, match="has waited"):
            queues.hold_input(MIB)


def test_a_forked_process_does_not_wait_for_its_parents_threads(monkeypatch):
    model, pid = Model(), os.getpid()
    with in_another_thread(turn_on(model)):
        assert not lock_of(model).acquire(blocking=False)
        with monkeypatch.context() as forked:
            forked.setattr(os, "getpid", lambda: pid + 1)
            assert lock_of(model).acquire(blocking=False)


@pytest.mark.parametrize("failing", ["_lock_on", "_read"])
def test_a_claim_ends_even_if_no_file_can_be_opened(ledger, monkeypatch, failing):
    def fail(*args):
        raise OSError("Too many open files")

    with monkeypatch.context() as broken, ledger.claim(True, None):
        broken.setattr(ledger_module, failing, fail)
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(ledger.others_run).result()


def test_another_calls_input_counts_as_room_while_its_step_runs():
    upload = Claim(1, 0.0, threading.get_ident(), False, 300, held_before=100)
    assert to_be_given_back([upload, replace(upload, is_step=True, held_before=400)], lambda pid: 450) == 350


@pytest.mark.parametrize(
    ("is_busy", "needed", "expected"),
    [(True, 900 * MIB, Refusal.BUSY), (True, 2 * GIB, Refusal.NOTHING_FITS), (False, 900 * MIB, Refusal.NOTHING_FITS)],
)
def test_a_step_that_would_fit_alone_is_refused_as_busy(ledger, is_busy, needed, expected):
    gate = queues.ServiceGate(BudgetGate(), ledger, queues.SharedMemory(HostMemory(), ledger))
    others = in_another_thread(ledger.claim(False, 300 * MIB)) if is_busy else nullcontext()
    with others, pytest.raises(BudgetError) as caught, gate.alone():
        raise BudgetError("no", device=DeviceKind.CPU, needed=needed, budget=650 * MIB, refusal=Refusal.NOTHING_FITS)
    assert caught.value.refusal is expected


def test_the_language_model_of_paddleocr_vl_gets_one_warning(ledger, capsys):
    model = SimpleNamespace(infer=type("PaddleOCRVLForConditionalGeneration", (), {})())
    coverage.check_model(model)
    coverage.check_model(model)
    said = capsys.readouterr().err
    assert (said.count("unprotected"), said.count("language model")) == (1, 1)
