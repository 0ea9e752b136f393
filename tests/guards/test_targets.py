"""Bounded targets against PaddleOCR's own transforms."""

import json
import random
import tracemalloc

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paddle_memsafe
from paddle_memsafe import MemSafeError, border_map
from paddle_memsafe.sizes import GIB, MIB
from tests.support import ocr_parts, ocr_project  # noqa: F401
from tests.support.reports import as_json, codes

pytestmark = pytest.mark.trainer
FAR = [[10, 10], [30000, 20], [30000, 30000], [10, 90]]


def make_border_map(polygons, size):
    from ppocr.data.imaug import MakeBorderMap

    data = {"image": np.zeros((*size, 3), np.uint8), "polys": polygons, "ignore_tags": [False] * len(polygons)}
    data = MakeBorderMap()(data)
    return data["threshold_map"], data["threshold_mask"]


@settings(max_examples=500)
@given(st.integers(0, 2**32), st.integers(3, 12), st.sampled_from([np.float32, np.float64, np.int32]), st.booleans())
def test_border_maps_equal_stock(seed, vertices, dtype, whole_numbers):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(20, 120, 2))
    polygons = rng.uniform(-20, 130, (2, 1, 2)) + rng.normal(0, rng.choice([2, 15, 60]), (2, vertices, 2))
    polygons[1, -1] = polygons[1, -2] if vertices > 3 else polygons[1, -1]  # as labels are padded to one length
    polygons = (polygons.round() if whole_numbers else polygons).astype(dtype)
    ours = border_map(polygons, size)
    try:
        stock = make_border_map(polygons, size)
    except (ValueError, IndexError):  # it fails on some polygons that are tiny, or wholly off the image
        assert np.isfinite(ours).all()
    else:
        np.testing.assert_allclose(ours, stock, atol=1e-6, rtol=0)


@pytest.mark.parametrize("vertices", [4, 400])
def test_a_far_vertex_costs_little(vertices):
    angles = np.linspace(0, 2 * np.pi, vertices, endpoint=False)
    polygon = FAR if vertices == 4 else 15000 + 21000 * np.c_[np.cos(angles), np.sin(angles)]
    with pytest.raises(MemoryError):  # under this folder's memory cap
        make_border_map(np.float32([polygon]), (640, 640))
    paddle_memsafe.enable()
    make_border_map(np.float32([[[1, 1], [9, 1], [9, 9]]]), (16, 16))
    tracemalloc.start()
    values, mask = make_border_map(np.float32([polygon]), (640, 640))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * MIB
    assert mask.all()
    assert values.max() > 0.69


@pytest.mark.parametrize("shape", [(40, 60), (40, 60, 1), (40, 60, 3), np.array([40, 60, 4])])
def test_an_images_shape_serves_as_its_size(shape):
    polygons = [ocr_project.rectangle(5, 5, 30, 20)]
    np.testing.assert_array_equal(border_map(polygons, shape), border_map(polygons, (40, 60)), strict=True)


@pytest.mark.parametrize("size", [(3, 40, 60), (1, 3, 40, 60), 40, (40,), (-1, 60), (40.5, 60), None])
def test_a_size_that_is_not_height_and_width(size):
    with pytest.raises(MemSafeError, match=r"image_size .*\(height, width\)"):
        border_map([ocr_project.rectangle(5, 5, 30, 20)], size)


def test_degenerate_polygons_are_skipped_with_one_warning(capsys):
    good = ocr_project.rectangle(5, 5, 30, 20)
    bad = [[], [[1, 1]], [[1, 1], [5, 5], [9, 9]], [[1, 1], [np.nan, 5], [9, 2]], [[0, 0], [1e30, 0], [0, 1e30]]]
    np.testing.assert_array_equal(border_map([*bad, good], (40, 40)), border_map([good], (40, 40)))
    assert capsys.readouterr().err.count("skipped") == 1


@pytest.mark.parametrize(("seed", "decorated"), [(0, False), (1, False), (2, False), (3, False), (0, True)])
def test_copy_paste_equals_stock(monkeypatch, seed, decorated):
    from ppocr.data.imaug import CopyPaste

    if decorated:
        monkeypatch.setattr(CopyPaste, "__call__", paddle.no_grad()(CopyPaste.__call__))

    def run():
        random.seed(seed)
        np.random.seed(seed)
        rng = np.random.default_rng(seed)
        boxes = [ocr_project.rectangle(5, 5, 5 + w, 5 + h) for w, h in rng.choice([8, 30, 110, 150, 600], (40, 2))]
        donor = {"polys": np.float32(boxes), "texts": ["a"] * 40, "ignore_tags": np.zeros(40, bool)}
        data = {
            "polys": np.float32([ocr_project.rectangle(0, 0, 4, 4)]),
            "texts": ["b"],
            "ignore_tags": np.zeros(1, bool),
        }
        donor["image"], data["image"] = rng.integers(0, 255, (2, 100, 120, 3), np.uint8)
        data = CopyPaste(objects_paste_ratio=1)({**data, "ext_data": [donor]})
        return data["image"].tobytes(), data["polys"].tolist(), np.random.random(), random.random()

    stock = run()
    paddle_memsafe.enable()
    assert run() == stock
    assert len(stock[1]) > 1


def bad_project(folder, polygons, **options):
    ocr_project.write_config(folder, Global={"eval_batch_step": [0, 1000], "epoch_num": 3}, **options)
    labels = folder / "train/labels.txt"
    lines = labels.read_text().splitlines()
    for index, polygon in enumerate(polygons):
        lines[index] = f"{index}.png\t{json.dumps(ocr_project.label([polygon]))}"
    labels.write_text("\n".join(lines) + "\n")
    return folder


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.slow
def test_training_on_bad_labels_with_workers(tmp_path, start_method):
    nan, flat = [[9, 9], [np.nan, 9], [50, 50], [9, 50]], [[1, 1], [5, 5], [9, 9], [7, 7]]
    bad_project(tmp_path, [FAR, nan, flat, []], train=[(128, 256)] * 6, workers=1, memsafe={"preflight": False})
    options = {"cap": 3 * GIB, "env": {"START_METHOD": start_method}}
    run = ocr_project.run_tool(tmp_path, "train", **options)
    assert run.status == 0
    assert "MemoryError" not in run.out + run.err
    assert [sum(f"{index}.png" in line for line in run.said) for index in range(5)] == [1, 1, 1, 1, 0]
    assert codes(as_json("report", tmp_path / "out")) == [
        "bad-label",
        "bad-label",
        "polygon-too-large",
        "sample-replaced",
    ]


@pytest.mark.parametrize("augment", [[], [{"CopyPaste": None}]])
def test_stock_runs_out_of_memory_on_them(tmp_path, augment):
    bad_project(tmp_path, [FAR] * 3, augment=augment)
    stock, ours = (ocr_project.run_tool(tmp_path, "train", protected=on, cap=3 * GIB) for on in (False, True))
    failures = ("MemoryError", "Insufficient memory")
    assert any(text in stock.out + stock.err for text in failures)
    assert ours.status == 0
    assert not any(text in ours.out + ours.err for text in failures)
