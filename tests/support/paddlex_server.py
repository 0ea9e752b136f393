"""Sends uploads to the application of `paddlex --serve`, in this process."""

import base64
from contextlib import contextmanager, nullcontext
from unittest import mock

import paddle_memsafe
from paddle_memsafe.integrations.shared.deployed import queues

from .uploads import blank_png


@contextmanager
def _busy_at(is_step):
    """The wait for the memory of an upload, or of a network's step, times out."""
    stock = queues.Ledger.claim

    def claim(ledger, is_for_a_step, *rest):
        if is_for_a_step == is_step:
            raise TimeoutError
        return stock(ledger, is_for_a_step, *rest)

    with mock.patch.object(queues.Ledger, "claim", claim):
        yield


def answers(pipeline):
    """The status and the message for each case."""
    from fastapi.testclient import TestClient
    from paddlex.inference.serving.basic_serving import create_pipeline_app

    small, large = blank_png(64, 64), blank_png(3200, 3200)
    cases = {
        "fits": (small, None),
        "broken": (b"junk", None),
        "too large to decode": (blank_png(16000, 16000), None),
        "too large to prepare": (large, None),
        "busy at the upload": (small, False),
        "busy at the network": (small, True),
    }
    found = {}
    for prefix, has_our_handlers in (("", True), ("stock's handlers, ", False)):
        paddle_memsafe.enable(enable=has_our_handlers)
        app = create_pipeline_app(pipeline, {"pipeline_name": "OCR"})
        paddle_memsafe.enable(enable=True, budget="200MiB", wait=1)
        with TestClient(app, raise_server_exceptions=False) as client:
            for case, (upload, is_step) in cases.items():
                request = {"file": base64.b64encode(upload).decode(), "fileType": 1, "visualize": False}
                with nullcontext() if is_step is None else _busy_at(is_step):
                    response = client.post("/ocr", json=request)
                found[prefix + case] = response.status_code, response.json()["errorMsg"]
    return found
