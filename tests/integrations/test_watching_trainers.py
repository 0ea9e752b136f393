"""The recorder on both real trainers."""

import sys
from pathlib import Path

import pytest

from paddle_memsafe import MemSafeCallback, disable
from paddle_memsafe.sizes import GIB
from tests.support import det_project, ocr_project
from tests.support.det_inprocess import trainer_for
from tests.support.process import python
from tests.support.reports import as_json, codes, lines, only
from tests.support.shapes import write_shapes

pytestmark = pytest.mark.trainer


@pytest.mark.slow
def test_ppdet_weights_are_bit_identical(project, tmp_path):
    det_project.write_config(project, tmp_path, TrainDataset={"sample_num": 12}, epoch=2, worker_num=1)
    stock = det_project.run_tool(tmp_path, "train", "--eval", protected=False).result
    assert det_project.run_tool(tmp_path, "train", "--eval").result["weights"] == stock["weights"]
    steps = lines(tmp_path / "out/memsafe", "step")
    assert [(s["phase"], s["epoch"]) for s in steps] == [("train", 0)] * 6 + [("train", 1)] * 6 + [("eval", 1)] * 10
    assert [Path(s["samples"][0]).name for s in steps[12:]] == [f"{index}.jpg" for index in range(10)]
    assert (steps[0]["shape"], len(steps[0]["samples"])) == ([2, 3, 64, 96], 2)


@pytest.mark.slow
def test_mask_rcnn_with_random_resizing_is_healthy(project, tmp_path):
    resize = {"RandomResize": {"target_size": [[side, 200] for side in range(32, 80, 2)], "interp": 1}}
    transforms = [{"Decode": {}}, resize, {"NormalizeImage": {}}, {"Permute": {}}]
    reader = {"sample_transforms": transforms, "batch_size": 1}
    det_project.write_config(project, tmp_path, TrainReader=reader, epoch=2, snapshot_epoch=1, worker_num=1)
    assert det_project.run_tool(tmp_path, "train", "--eval").status == 0
    output = as_json("report", tmp_path / "out")
    assert (output["findings"], output["ranks"][0]["steps"]["train"]) == ([], 400)


def test_attach_to_a_trainer_that_already_exists(project, tmp_path):
    visualdl = pytest.importorskip("visualdl")
    det_project.write_config(project, tmp_path, TrainDataset={"sample_num": 4}, epoch=1)
    with trainer_for(tmp_path, "train", use_vdl=True, vdl_log_dir=str(tmp_path / "vdl")) as trainer:
        MemSafeCallback(log_dir=tmp_path / "logs").attach(trainer)
        trainer.train()
        trainer._callbacks[-1].vdl_writer.close()
    disable()
    assert "train" not in vars(trainer)
    names = {Path(name).name for step in lines(tmp_path / "logs", "step") for name in step["samples"]}
    assert names == {"0.jpg", "1.jpg", "2.jpg", "3.jpg"}
    reader = visualdl.LogReader(file_path=str(next((tmp_path / "vdl").iterdir())))
    assert any("memsafe/rss_mib" in tag for tag in reader.get_tags()["scalar"])


def test_a_stock_paste_that_fails_is_explained(project, tmp_path):
    photos = write_shapes(tmp_path / "val", [det_project.PHOTO])
    det_project.write_config(project, tmp_path, photos, **det_project.HUNDRED_DETECTIONS)
    assert det_project.run_tool(tmp_path, "eval", "-o", "memsafe.paste=off", cap=3 * GIB).status == 1
    finding = only(as_json("report", tmp_path / "out"), "oom")
    assert (finding["cause"], finding["sample"]) == ("mask-paste", str(photos / "img/0.jpg"))
    assert "paste=rle" in finding["fix"]


@pytest.mark.parametrize("outermost", ["launch", "run"])
@pytest.mark.slow
def test_two_ranks(project, tmp_path, outermost):
    det_project.write_config(project, tmp_path, TrainDataset={"sample_num": 16}, epoch=1)
    launch = ["-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nproc_per_node", "2"]
    ours = [Path(sys.executable).with_name("paddle-memsafe"), "run"]
    launchers = [*launch, *ours] if outermost == "launch" else [*ours, *launch]
    env = {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}
    run = python(*launchers, det_project.TOOL, "train", "--eval", "-c", "job.yml", cwd=tmp_path, env=env, timeout=180)
    assert run.status == 0, run.out + run.err
    output = as_json("report", tmp_path / "out/memsafe")
    assert [rank["steps"] for rank in output["ranks"]] == [{"train": 4, "eval": 10}, {"train": 4}]
    assert output["worst_rank"] == max(output["ranks"], key=lambda rank: rank["peaks"]["rss"])["rank"]
    assert f"Worst rank: {output['worst_rank']}" in output["verdict"]


def test_ppocr_loops(tmp_path):
    ocr_project.write_config(tmp_path, workers=1)
    assert ocr_project.run_tool(tmp_path, "train", protected=False).status == 0
    stock = (tmp_path / "out/latest.pdparams").read_bytes()
    assert ocr_project.run_tool(tmp_path, "train", "-o", "memsafe.log_dir=logs", "memsafe.targets=off").status == 0
    assert (tmp_path / "out/latest.pdparams").read_bytes() == stock
    steps = lines(tmp_path / "logs", "step")
    assert [(s["phase"], s["epoch"]) for s in steps] == [
        ("train", 1),
        ("train", 1),
        ("train", 2),
        ("eval", 2),
        ("train", 2),
    ]
    assert (steps[3]["samples"], steps[3]["shape"]) == ([str(tmp_path / "val/0.png")], [1, 3, 736, 992])
    assert codes(as_json("report", tmp_path / "logs")) == []


def test_attach_ppocr(tmp_path):
    ocr_project.write_config(tmp_path)
    code = "import ocr_tool, paddle_memsafe\npaddle_memsafe.MemSafeCallback(log_dir='logs').attach_ppocr()\nocr_tool.main()"
    assert python("-c", code, "eval", "-c", "job.yml", cwd=tmp_path).result["hmean"] > 0.5
    assert as_json("report", tmp_path / "logs")["ranks"][0]["steps"] == {"eval": 1}
