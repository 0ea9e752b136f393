"""Export and `deploy/python/infer.py`, which only a checkout has."""

import json
import os
import shutil
from pathlib import Path

import pytest

from paddle_memsafe.sizes import GIB
from tests.support import det_project
from tests.support.det_inprocess import assert_same_results
from tests.support.process import CLI, python
from tests.support.shapes import write_shapes

pytestmark = [pytest.mark.trainer, pytest.mark.skipif("PADDLEDETECTION" not in os.environ, reason="needs a checkout")]


def test_small_masks_give_stocks_result_and_fit_a_photo(project, tmp_path):
    def export(name, *options):
        words = [
            "-c",
            "job.yml",
            f"--output_dir={name}",
            "-o",
            "weights=" + str(project / "trained.pdparams"),
            *options,
        ]
        run = python(*CLI, "run", checkout / "tools/export_model.py", *words, cwd=tmp_path)
        assert run.status == 0, run.err
        return run

    def infer(name, images, protected):
        shutil.rmtree(tmp_path / "results", ignore_errors=True)
        words = [f"--model_dir={name}/job", f"--image_dir={images}/img", "--output_dir=results", "--save_results"]
        launcher = [*CLI, "run"] if protected else []
        run = python(*launcher, checkout / "deploy/python/infer.py", *words, cwd=tmp_path, cap=3 * GIB)
        if run.status:
            return None
        results = json.loads((tmp_path / "results/mask.json").read_text())
        # Stock takes the files in any order, and numbers them as it goes.
        return [{**result, "image_id": result["file_name"]} for result in sorted(results, key=lambda r: r["file_name"])]

    checkout = Path(os.environ["PADDLEDETECTION"])
    det_project.write_config(project, tmp_path, **det_project.HUNDRED_DETECTIONS)
    small = write_shapes(tmp_path / "small", [(128, 192)] * 2, seed=1)
    photos = write_shapes(tmp_path / "photos", [det_project.PHOTO] * 2, seed=1)
    assert "keeps the dense paste" in export("stock").err
    export("ours", "memsafe.export=small-masks")
    assert_same_results(infer("ours", small, protected=True), infer("stock", small, protected=False))
    assert infer("stock", photos, protected=False) is None
    # Stock's graph, too, works the size out from the resized image, which is 96x64 here.
    assert {tuple(result["segmentation"]["size"]) for result in infer("ours", photos, protected=True)} == {(2848, 4272)}
