"""Predictions against what the real trainers do, and the preflight scan inside them."""

import json
import logging

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from paddle_memsafe import MemSafeError, enable, scan_dataset
from paddle_memsafe.scan.resize import ResizeRule
from paddle_memsafe.sizes import GIB
from paddle_memsafe.trainers import ppocr
from paddle_memsafe.trainers.ppdet.frontend.transforms import TRANSFORMS
from paddle_memsafe.trainers.ppocr.frontend.transforms import det_resize_for_test
from tests.support import det_project, ocr_parts, ocr_project  # noqa: F401
from tests.support.det_inprocess import trainer_for
from tests.support.process import python
from tests.support.shapes import write_shapes

pytestmark = pytest.mark.trainer
SIZES = st.tuples(st.integers(8, 400), st.integers(8, 400))
SIDES = st.integers(32, 300)


@settings(max_examples=200)
@given(SIZES, st.lists(SIDES, min_size=2, max_size=2), st.booleans(), st.sampled_from([0, 32, 128]), st.booleans())
def test_ppdet_shapes(size, target, keep_ratio, stride, pad):
    from ppdet.data import transform

    scale = min(min(target) / min(size), max(target) / max(size))
    # On an exact half, release 2.6 rounds to even and later releases up.
    assume(all(abs(side * scale % 1 - 0.5) > 1e-6 and side * scale > 1 for side in size))
    rules = [("Resize", {"target_size": target, "keep_ratio": keep_ratio})] + [("Pad", {"size": [304, 320]})] * pad
    sample = {"image": np.zeros((*size, 3), np.uint8)}
    for name, options in [*rules, ("Permute", {})]:
        sample = getattr(transform, name)(**options)(sample)
    (padded,) = transform.PadBatch(stride)([sample])
    assert (
        ResizeRule([*rules, ("PadBatch", {"pad_to_stride": stride})], TRANSFORMS, "")(size) == padded["image"].shape[1:]
    )


@given(SIZES, st.booleans(), st.sampled_from([31, 127]))
def test_centernet_shapes(size, keep_res, pad):
    from ppdet.data import transform

    options = {"keep_res": keep_res, "pad": pad, "input_h": 96}
    real = transform.WarpAffine(**options)({"image": np.zeros((*size, 3), np.uint8)})["image"].shape[:2]
    assert ResizeRule([("WarpAffine", options)], TRANSFORMS, "")(size) == real


@settings(max_examples=300)
@given(
    SIZES,
    st.fixed_dictionaries(
        {},
        optional={
            "limit_side_len": SIDES,
            "limit_type": st.sampled_from(["min", "max", "resize_long"]),
            "resize_long": st.integers(64, 300),
            "image_shape": st.lists(SIDES, min_size=2, max_size=2),
            "keep_ratio": st.booleans(),
        },
    ),
)
def test_ppocr_shapes(size, options):
    from ppocr.data.imaug.operators import DetResizeForTest

    real = DetResizeForTest(**options)({"image": np.zeros((*size, 3), np.uint8)})["image"].shape[:2]
    assert det_resize_for_test(size, options) == real


PEAK = """
import sys, {tool}, paddle
{tool}.main()
print("RESULT", paddle.base.core.host_memory_stat_peak_value("Allocated", 0))
"""


def test_predicted_paste_peak(project, tmp_path):
    val = write_shapes(tmp_path / "val", [(320, 480)])
    det_project.write_config(project, tmp_path, val, **det_project.HUNDRED_DETECTIONS)
    (finding,) = scan_dataset("job.yml", budget="100MiB", split="eval")
    measured = python("-c", PEAK.format(tool="det_tool"), "eval", "-c", "job.yml").result
    assert finding.bytes == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(
    ("size", "names", "page"),
    [("server", ("PPHGNetV2_B4", "LKPAN"), (448, 640)), ("mobile", ("PPLCNetV3", "RSEFPN"), (960, 1280))],
)
@pytest.mark.slow
def test_predicted_detector_peak(tmp_path, size, names, page):
    resize = {"limit_side_len": 2000, "limit_type": "max"}
    ocr_project.write_config(tmp_path, [page], net={"name": "V5", "size": size}, resize=resize)
    measured = python("-c", PEAK.format(tool="ocr_tool"), "eval", "-c", "job.yml").result
    options = [f"Architecture.{part}.name={name}" for part, name in zip(("Backbone", "Neck"), names)]
    (finding,) = scan_dataset("job.yml", options, budget="100MiB", split="eval")
    assert finding.bytes == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(("paste", "mode"), [("off", "error"), ("off", "warn"), ("rle", "error"), ("off", "off")])
def test_preflight_in_ppdet(project, tmp_path, capsys, paste, mode):
    val = write_shapes(tmp_path / "val", [(128, 192)])
    det_project.write_config(project, tmp_path, val, TrainDataset={"sample_num": 2}, epoch=1)
    enable(paste=paste, preflight=mode, budget="64MiB")
    with trainer_for(tmp_path, "train") as trainer:
        if (paste, mode) == ("off", "error"):
            with pytest.raises(MemSafeError, match="1 paste-too-large"):
                trainer.train(validate=True)
            assert "step_id" not in trainer.status
        else:
            trainer.train(validate=True)
    assert ("paste-too-large" in capsys.readouterr().err) == (paste == "off" != mode)


def test_preflight_in_ppocr(tmp_path):
    ocr_project.write_config(tmp_path)
    with (tmp_path / "val/labels.txt").open("a") as labels:
        print("gone.png", json.dumps(ocr_project.label([ocr_project.rectangle(0, 0, 9, 9)])), sep="\t", file=labels)
    run = ocr_project.run_tool(tmp_path, "train", "-o", "memsafe.preflight=error", cap=3 * GIB)
    assert run.status == 1
    assert "gone.png" in run.err
    assert "preflight found errors (1 missing-file)" in run.err
    assert "global_step" not in run.out


def test_preflight_reads_an_lmdb_that_the_trainer_has_open(tmp_path, capsys):
    import lmdb
    from ppocr.data import LMDBDataSet

    from paddle_memsafe.integrations.shared.preflight import preflight

    with lmdb.open(str(tmp_path / "db")) as store, store.begin(write=True) as change:
        for key, value in {b"num-samples": b"1", b"image-000000001": b"junk", b"label-000000001": b"a"}.items():
            change.put(key, value)
    dataset = {"name": "LMDBDataSet", "data_dir": str(tmp_path / "db"), "transforms": []}
    config = {"Global": {}, "Train": {"dataset": dataset, "loader": {"batch_size_per_card": 1, "shuffle": False}}}
    preflight(ppocr.TRAINER, config, ["train"], [LMDBDataSet(config, "Train", logging.getLogger())])
    assert "1 sample, 1 unreadable-image" in capsys.readouterr().err
