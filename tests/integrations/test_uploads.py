"""Uploads are priced before they are decoded, and a PDF is rendered a page at a time."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import paddle_memsafe
from paddle_memsafe import BudgetError
from paddle_memsafe.sizes import GIB, MIB
from tests.support import deployed, ocr_parts
from tests.support.ocr_project import sparse_text_page
from tests.support.process import python
from tests.support.reports import lines
from tests.support.uploads import blank_pdf, blank_png

pytestmark = pytest.mark.trainer
SMALL, POSTER = (60, 40), (9000, 9000)


@pytest.fixture(scope="module")
def ocr():
    return deployed.paddleocr_2(det_limit_side_len=160)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("paddle_memsafe.integrations.shared.deployed.predictors.map_large_blocks", lambda: None)


def peak_of(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def outcome(function):
    try:
        return function()
    except Exception as error:
        return type(error), str(error)


def test_a_huge_png_is_refused_from_its_header_and_broken_files_go_to_stock(ocr, capsys):
    huge = blank_png(16000, 16000)
    Path("huge.png").write_bytes(huge)
    Path("junk.pdf").write_bytes(b"junk")
    broken = [b"junk", b"", huge[:100], "missing.png", "junk.pdf"]
    stock = [outcome(lambda each=each: ocr.ocr(each, cls=False)) for each in broken]
    paddle_memsafe.enable(budget="300MiB")

    def refuse():
        for upload, name in (("huge.png", "huge.png"), (huge, "An image")):
            with pytest.raises(BudgetError, match=rf"{name} \(16000x16000\) is too large. Decoding") as caught:
                ocr.ocr(upload, cls=False)
            assert (caught.value.refusal, caught.value.budget) == ("upload", 300 * MIB)

    assert peak_of(refuse) < 50 * MIB
    assert "Scale the file down" in capsys.readouterr().err
    assert [outcome(lambda each=each: ocr.ocr(each, cls=False)) for each in broken] == stock


@pytest.mark.parametrize(("mode", "options"), [("RGB", {}), ("L", {"rec": False}), ("RGBA", {})])
def test_the_claim_is_what_stock_takes(ocr, monkeypatch, mode, options):
    Image.new(mode, (1200, 900), "white").save("page.png")
    taken = peak_of(lambda: ocr.ocr("page.png", cls=False, **options))
    claims = []
    monkeypatch.setattr("paddle_memsafe.integrations.shared.deployed.uploads.hold_input", claims.append)
    paddle_memsafe.enable()
    ocr.ocr("page.png", cls=False, **options)
    assert 0.85 * taken < claims[-1] <= taken


def test_a_pdf_gives_stocks_results_and_each_page_is_named(ocr, tmp_path):
    pages = [sparse_text_page((96, 160), lines=1, seed=seed) for seed in range(2)]
    pages[0].save("text.pdf", save_all=True, append_images=pages[1:], resolution=144)
    stock = ocr.ocr("text.pdf", cls=False)
    assert stock[0] and stock[1] and stock[0] != stock[1]
    paddle_memsafe.enable(budget="300MiB")
    assert ocr.ocr("text.pdf", cls=False) == stock
    assert [step["samples"] for step in lines(tmp_path / "memsafe", "step")] == [
        ["text.pdf page 1"],
        ["text.pdf page 2"],
    ]

    from ppocr.utils.utility import check_and_read

    assert np.array(check_and_read("text.pdf")[0]).shape == (2, 96, 160, 3)  # other callers get a real list
    with pytest.raises(BudgetError, match=r"plan.pdf page 2 \(9000x9000\)"):
        ocr.ocr(blank_pdf("plan.pdf", [SMALL, POSTER]), cls=False)


def test_a_long_pdf_peaks_as_a_short_one_does(ocr, monkeypatch):
    monkeypatch.setattr(ocr, "text_detector", lambda page: (np.zeros(0), 0))
    files = [blank_pdf(f"{count}.pdf", [(300, 400)] * count) for count in (3, 30)]

    def growth():
        short, long = (peak_of(lambda file=file: ocr.ocr(file, rec=False, cls=False)) for file in files)
        return long / short

    assert growth() > 4
    paddle_memsafe.enable()
    assert growth() < 1.2


PADDLEX = """
import json, deployed, numpy as np, paddle_memsafe
from tests.support import paddlex_server
pipeline = deployed.paddlex_pipeline()
from paddlex.inference.utils.pdfium_lock import pdfium_lock
from paddlex.inference.serving.infra import utils as server
from paddle_memsafe.integrations.shared.deployed import queues
from paddle_memsafe.runtime import current

def read(model, upload, key="rec_texts"):
    found = []
    try:
        for result in model(upload):
            assert current().state(queues._Input).claim is None
            found.append([result["page_index"], np.array(result[key]).tolist()])
    except MemoryError as error:
        assert not pdfium_lock.locked()
        found.append(str(error))
    return found

def serve(name, kind):
    try:
        return len(server.file_to_images(open(name, "rb").read(), kind)[0])
    except paddle_memsafe.BudgetError as error:
        return str(error)

def all_that_fit():
    detected = read(pipeline.text_det_model, ["text.pdf", np.zeros((64, 64, 3), np.uint8)], "dt_polys")
    return [read(pipeline.predict, "fit"), detected, serve("text.pdf", "PDF"), serve("fit/text.tiff", "IMAGE")]

stock = all_that_fit()
paddle_memsafe.enable(budget="200MiB")
claims, claim = [], queues.Ledger.claim
queues.Ledger.claim = lambda self, is_step, *rest: (is_step or claims.append(rest[0]), claim(self, is_step, *rest))[1]
read(pipeline.predict, "text.pdf")
claimed = list(claims)
refused = [read(model, name)[-1] for model, name in
           [(pipeline.predict, "huge.png"), (pipeline.text_det_model, "huge.png"), (pipeline.predict, "plan.pdf"),
            (pipeline.predict, "plan.tiff")]]
refused += [serve("huge.png", "IMAGE"), serve("plan.pdf", "PDF"), serve("plan.tiff", "IMAGE")]
queues.Ledger.claim = claim
print("RESULT", json.dumps([stock, all_that_fit(), claimed, refused, paddlex_server.answers(pipeline)]))
"""


@pytest.mark.skipif(ocr_parts.paddle.__version__[0] == "2", reason="PaddleX needs Paddle 3")
def test_paddlex_pipelines_models_and_server(tmp_path):
    (tmp_path / "fit").mkdir()
    first, second = (sparse_text_page((96, 160), lines=1, seed=seed) for seed in range(2))
    first.save("fit/text.tiff", save_all=True, append_images=[second.copy()])
    first.save("text.pdf", save_all=True, append_images=[second], resolution=144)
    first.save("fit/text.png")
    Path("huge.png").write_bytes(blank_png(16000, 16000))
    blank_pdf("plan.pdf", [SMALL, POSTER])
    Image.new("1", SMALL).save("plan.tiff", save_all=True, append_images=[Image.new("1", (5000, 5000))])
    (tmp_path / "s.py").write_text(PADDLEX)

    stock, protected, claimed, refused, answers = python("s.py", cwd=tmp_path, cap=3 * GIB).result
    assert protected == stock and len(stock[0]) == 3 and all(texts for _, texts in stock[0])
    assert len(claimed) == 2 and min(claimed) > 96 * 160 * 20  # once for each page, with the detector's input
    assert [message.partition(" (")[0] for message in refused] == [
        *("huge.png", "huge.png", "plan.pdf page 2", "plan.tiff page 2"),
        *("An image", "An upload page 2", "An upload page 2"),
    ]
    expected = {
        "fits": (200, "Success"),
        "broken": (422, "Invalid input file"),
        "too large to decode": (422, "(16000x16000) is too large"),
        "too large to prepare": (422, "(3200x3200) is too large"),
        "busy at the upload": (503, "Try again later"),
        "busy at the network": (503, "Try again later"),
        "stock's handlers, too large to prepare": (500, "Internal server error"),
        "stock's handlers, busy at the upload": (422, "Invalid input file"),
    }
    for case, (status, words) in expected.items():
        assert answers[case][0] == status and words in answers[case][1], case
