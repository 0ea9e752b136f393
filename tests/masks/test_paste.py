"""Every paste mode against PaddleDetection's own `paste_mask`, and the RLE strings against pycocotools."""

import pickle
import tracemalloc

import numpy as np
import paddle
import pycocotools.mask as coco
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ppdet.modeling.post_process import paste_mask

from paddle_memsafe import MemSafeError, RleMasks, paste_masks_rle
from paddle_memsafe.masks import outline, paste_capped_rle, paste_dense
from paddle_memsafe.masks.rle import decode_toggles, encode_toggles
from paddle_memsafe.masks.stack import decode_rle
from paddle_memsafe.sizes import MIB
from tests.support.blobs import blob_masks, log_uniform_boxes

pytestmark = pytest.mark.trainer

MASKS = {
    "blob": lambda rng, side: blob_masks(rng, 1, side)[0],
    "noise": lambda rng, side: rng.random((side, side)),
    "binary": lambda rng, side: rng.random((side, side)) > 0.5,
    "ties": lambda rng, side: rng.integers(0, 3, (side, side)) / 2,
    "empty": lambda rng, side: np.zeros((side, side)),
    "full": lambda rng, side: np.ones((side, side)),
}
BOXES = {
    "inside": lambda rng, h, w: log_uniform_boxes(rng, 1, (h, w))[0],
    "overhanging": lambda rng, h, w: np.sort(rng.uniform(-1, 2, (2, 2)) * [w, h], axis=0).ravel(),
    "outside": lambda rng, h, w: np.array([w + 1, -50, w + 90, -1]),
    "full height": lambda rng, h, w: np.array([w * rng.uniform(0, 0.4), 0, w * rng.uniform(0.6, 1), h]),
    "whole image": lambda rng, h, w: np.array([0, 0, w, h]),
    "under a pixel": lambda rng, h, w: np.tile(rng.integers(0, (w, h)) + 0.5, 2) + rng.uniform(0.01, 0.5) * SPREAD,
    "on pixel centres": lambda rng, h, w: np.tile(rng.integers(0, (w, h)) + 0.5, 2) + 14 * SPREAD,
}
SPREAD = np.array([-1, -1, 1, 1])


@st.composite
def cases(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    size = draw(st.tuples(st.integers(1, 90), st.integers(1, 90)))
    side = draw(st.sampled_from([1, 2, 7, 14, 28, 56]))
    kinds = draw(st.lists(st.tuples(st.sampled_from(list(MASKS)), st.sampled_from(list(BOXES))), min_size=1))
    masks = np.array([MASKS[mask](rng, side) for mask, _ in kinds], draw(st.sampled_from([np.float32, np.float16])))
    boxes = np.array([BOXES[box](rng, *size) for _, box in kinds], np.float32)
    return masks, boxes, size, draw(st.sampled_from([0.5, 0.5, 0.05, 0.3, 0.9, 1.0, 0.0, -0.1]))


def stock_values(masks, boxes, size):
    return paste_mask(paddle.to_tensor(masks[:, None].astype(np.float32)), paddle.to_tensor(boxes), *size).numpy()


def assert_exact(result, values, threshold):
    assert not ((result != (values >= threshold)) & (np.abs(values - threshold) > 1e-4)).any()


@settings(max_examples=400)
@given(cases(), st.sampled_from([16, 1 << 14]))
def test_rle_equals_stock(case, work):
    masks, boxes, size, threshold = case
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outline, "_WORK", work)
        rles = paste_masks_rle(masks, boxes, size, threshold)
    decoded = coco.decode(rles)
    assert_exact(decoded.transpose(2, 0, 1), stock_values(masks, boxes, size), threshold)
    assert [rle["counts"].encode() for rle in rles] == [rle["counts"] for rle in coco.encode(decoded)]


@settings(max_examples=200)
@given(cases(), st.sampled_from([600, MIB]))
def test_dense_equals_stock(case, budget):
    masks, boxes, size, threshold = case
    binary, soft = np.zeros((len(masks), *size), np.int32), np.zeros((len(masks), *size), np.float32)
    paste_dense(masks, boxes, binary, threshold, budget)
    paste_dense(masks, boxes, soft, None, budget)
    values = stock_values(masks, boxes, size)
    assert_exact(binary, values, threshold)
    np.testing.assert_allclose(soft, values, atol=1e-4)


@given(cases(), st.sampled_from([1, 3, 5]), st.sampled_from([1, 2, 4]))
def test_cap_is_the_small_paste_enlarged(case, down, across):
    masks, boxes, size, threshold = case
    boxes = boxes.astype(float) + 0.0123  # off exact ties, which scaling could tip either way
    large = size[0] * down, size[1] * across
    capped = paste_capped_rle(masks, boxes * [across, down, across, down], large, size, threshold)
    expected = coco.decode(paste_masks_rle(masks, boxes, size, threshold)).repeat(down, 0).repeat(across, 1)
    np.testing.assert_array_equal(coco.decode(capped), expected)


def test_more_than_2_to_the_31_pixels_times_instances_in_a_few_megabytes():
    rng = np.random.default_rng(0)
    size = (9000, 13560)
    masks, boxes = blob_masks(rng, 40), log_uniform_boxes(rng, 40, size)
    boxes[-1] = (13300, 8800, 13560, 9000)
    tracemalloc.start()
    rles = paste_masks_rle(masks, boxes, size)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(masks) * size[0] * size[1] > 2**32
    assert peak < 32 * MIB
    corner = stock_values(masks[-1:], boxes[-1:] - np.float32([13200, 8700] * 2), (300, 360))[0]
    last = decode_rle(rles[-1])
    assert_exact(last[8700:, 13200:], corner, 0.5)
    assert last[8700:, 13200:].sum() == coco.area(rles[-1]) > 10_000


def test_one_image_above_2_to_the_31_pixels():
    (rle,) = paste_masks_rle(np.ones((1, 28, 28)), [[59_990, 49_990, 60_000, 50_000]], (50_000, 60_000))
    assert coco.area(rle) == 100
    assert decode_toggles(rle)[[0, -1]].tolist() == [59_990 * 50_000 + 49_990, 3_000_000_000]


def test_dense_working_memory_stays_under_a_budget_smaller_than_one_mask():
    out = np.zeros((1, 3000, 4000), np.int32)
    tracemalloc.start()
    paste_dense(np.ones((1, 28, 28)), [[0, 0, 4000, 3000]], out, 0.5, budget=MIB)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < MIB
    assert out.mean() > 0.99


@given(st.lists(st.integers(0, 12), max_size=30).map(lambda t: sorted(t[: len(t) // 2 * 2])))
def test_strings_equal_those_of_pycocotools(toggles):
    flat = (np.bincount(toggles, minlength=13).cumsum() % 2)[:12].astype(np.uint8)
    bitmap = flat.reshape(4, 3).T
    (rle,) = encode_toggles(np.array(toggles, np.int64), 1, (3, 4))
    assert rle["counts"].encode() == coco.encode(np.asfortranarray(bitmap))["counts"]
    np.testing.assert_array_equal(decode_rle(rle), bitmap)


def test_no_instances():
    assert paste_masks_rle(np.zeros((0, 28, 28)), np.zeros((0, 4)), (5, 5)) == paste_masks_rle([], [], (5, 5)) == []


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_tensors(dtype):
    masks, boxes = np.eye(4, dtype=np.float32)[None] * 0.75, np.float32([[2, 2, 30, 40]])
    tensors = paddle.to_tensor(masks).astype(dtype), paddle.to_tensor(boxes), paddle.to_tensor([50, 40])
    assert paste_masks_rle(*tensors) == paste_masks_rle(masks, boxes, (50, 40))


def test_bad_instances_are_empty_and_warn_once(capsys):
    masks = np.ones((6, 28, 28))
    masks[3, 5, 5] = np.nan
    boxes = [[5, 5, 5, 9], [9, 9, 2, 2], [np.nan, 0, 9, 9], [0, 0, 9, 9], [0, 0, np.inf, 9], [0, 0, 4, 4]]
    for _ in range(2):
        assert coco.area(paste_masks_rle(masks, boxes, (10, 10))).tolist() == [0, 0, 0, 0, 0, 16]
    assert capsys.readouterr().err.count("NaN") == 1


@pytest.mark.parametrize(
    ("masks", "boxes", "size", "message"),
    [
        (np.ones((2, 4, 4)), np.ones((3, 4)), (5, 5), "2 masks but 3 boxes"),
        (np.ones((4, 4)), np.ones((1, 4)), (5, 5), r"masks must have shape .* got \[4, 4\]"),
        (np.ones((1, 4, 4)), np.ones((1, 6)), (5, 5), r"boxes must have shape .* got \[1, 6\]"),
        (np.ones((1, 4, 4)), [["a"] * 4], (5, 5), "boxes must hold numbers"),
        (np.ones((1, 4, 4)), np.ones((1, 4)), (5, 5, 3), "image_size"),
        (np.ones((1, 4, 4)), np.ones((1, 4)), (0, 5), "image_size"),
    ],
)
def test_mismatched_shapes(masks, boxes, size, message):
    with pytest.raises(MemSafeError, match=message):
        paste_masks_rle(masks, boxes, size)


def test_rle_masks_act_as_the_padded_array():
    rng = np.random.default_rng(0)
    small, large = rng.random((4, 5)) > 0.5, rng.random((6, 7)) > 0.5
    masks = RleMasks([coco.encode(np.asfortranarray(mask, np.uint8)) for mask in (small, large, large)])
    dense = np.array([np.pad(small.astype(np.int32), (0, 2), constant_values=-1), large, large])
    for key in (0, -1, slice(1, None), (1, 2), (slice(None), 1), [2, 0], np.array([True, False, True]), (..., 0)):
        np.testing.assert_array_equal(masks[key], dense[key], strict=True)
    np.testing.assert_array_equal(np.asarray(pickle.loads(pickle.dumps(masks)).numpy()), dense, strict=True)
    np.testing.assert_array_equal(list(masks), dense)
    np.testing.assert_array_equal(masks > 0, dense > 0)
    assert (masks.shape, masks.sum()) == (dense.shape, dense.sum())
