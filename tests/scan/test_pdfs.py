"""`scan` prices PDFs, and the decoding of what a deployed pipeline reads."""

import pytest

from paddle_memsafe import scan_dataset
from tests.support.uploads import blank_pdf, blank_png


def scan(folder, budget, **options):
    found = scan_dataset(images=folder, budget=budget, device="cpu", **options)
    return {finding.sample.rpartition("/")[2]: finding for finding in found}


def test_a_page_is_priced_at_the_size_that_each_release_renders(tmp_path):
    blank_pdf(tmp_path / "plan.PDF", [(200, 100), (1500, 1100), (200, 100), (1500, 1100)])
    (finding,) = scan(tmp_path, "4GiB", model="server-det").values()
    assert finding.message.startswith("Page 2 of this PDF, and 1 more of that size. This 3000x2200 image")
    options = {"model": "server-det", "paddleocr": 2, "limit_side_len": 4000}
    assert "This 1500x1100 image" in scan(tmp_path, "4GiB", **options)["plan.PDF"].message
    assert not scan(tmp_path, "4GiB", model="mobile-det")


def test_decoding_is_priced_though_the_network_gets_a_small_input(tmp_path):
    (tmp_path / "huge.png").write_bytes(blank_png(16000, 16000))
    options = {"model": "mobile-det", "paddleocr": 2}
    finding = scan(tmp_path, "2GiB", **options)["huge.png"]
    assert finding.code == "input-too-large" and finding.message.startswith("Decoding")
    assert finding.bytes == pytest.approx(9 * 16000**2, rel=0.02)
    assert not scan(tmp_path, "3GiB", **options)


def test_pdfs_that_cannot_be_read_are_findings(tmp_path):
    fitz = pytest.importorskip("fitz")
    with fitz.open(blank_pdf(tmp_path / "sound.pdf", [(200, 100)])) as document:
        document.save(tmp_path / "locked.pdf", encryption=fitz.PDF_ENCRYPT_AES_256, user_pw="a", owner_pw="b")
    (tmp_path / "empty.pdf").write_bytes(b"")
    (tmp_path / "cut.pdf").write_bytes((tmp_path / "sound.pdf").read_bytes()[:60])
    found = scan(tmp_path, "4GiB", model="mobile-det")
    assert {name: finding.code for name, finding in found.items()} == dict.fromkeys(
        ["locked.pdf", "empty.pdf", "cut.pdf"], "unreadable-image"
    )
    assert "password" in found["locked.pdf"].message and "damaged" in found["cut.pdf"].message
