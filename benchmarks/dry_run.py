"""`dry-run` against a whole real epoch: its predicted peak, its time, and the batch that it suggests under a cap.

PADDLEOCR must be a checkout of 3.x, for the detector and the recogniser. Name cases to run only those.
`--cap` also trains the suggested batch under a memory cap, and one that is a quarter larger. Both get the variable
that `dry-run` prints with that batch. PP-YOLOE runs only on Paddle 2: its assigners in the PyPI release fail on 3.
"""

import importlib.metadata
import json
import math
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml

from benchmarks.common import finish
from paddle_memsafe.sizes import GIB, format_bytes
from tests.support import det_project, ocr_project
from tests.support.process import CLI, SUPPORT, python
from tests.support.reports import as_json, lines
from tests.support.shapes import write_shapes

CAP = 2 * GIB
PREPARE = [{"NormalizeImage": {}}, {"Permute": {}}]


def detection(folder, sizes, outliers, **changes):
    """The last `outliers` photos get a hundred times the boxes."""
    data = write_shapes(folder / "data/train", sizes)
    labels = json.loads((data / "ann.json").read_text())
    last = {image["id"] for image in labels["images"][-outliers:]}
    crowded = [entry for entry in labels["annotations"] if entry["image_id"] in last]
    labels["annotations"] += [{**entry, "id": 10_000 + index} for index, entry in enumerate(crowded * 100)]
    (data / "ann.json").write_text(json.dumps(labels))
    (folder / "job.yml").write_text(
        json.dumps({"_BASE_": [str(SUPPORT / "tiny_mask_rcnn.yml")], "epoch": 1, **changes})
    )
    return [det_project.TOOL, "train", "-c", "job.yml", "-o"], ["TrainReader.batch_size"]


def photos(ordinary, outliers):
    """Photos, a third of them upright, then `outliers` panoramas and as many photos that are to be crowded."""
    usual = [(128, 192), (128, 192), (192, 128)] * (ordinary // 3)
    return usual + [(96, 256)] * outliers + usual[:outliers]


def mask_rcnn(folder, sizes, outliers, sides=(154, 161, 169, 177, 184, 192), longest=320):
    """By default the short side varies as much as in the stock configs."""
    resize = {"RandomResize": {"target_size": [[side, longest] for side in sides], "interp": 1}}
    return detection(folder, sizes, outliers, TrainReader={"sample_transforms": [{"Decode": {}}, resize, *PREPARE]})


def short_epoch(folder, portraits):
    sizes = [(128, 192)] * (40 - portraits) + [(192, 128)] * portraits + [(96, 256)] * 3 + [(128, 192)]
    return mask_rcnn(folder, sizes, 1, sides=(144, 160, 176, 192))


def ppyoloe(folder, ordinary=108, outliers=6, sides=(288, 320)):
    resize = {"BatchRandomResize": {"target_size": list(sides), "random_size": True, "keep_ratio": False}}
    reader = {
        "sample_transforms": [{"Decode": {}}],
        "batch_transforms": [resize, *PREPARE, {"PadGT": {}}],
        "collate_batch": True,
    }
    head = {
        "static_assigner_epoch": 30,
        "static_assigner": {"name": "ATSSAssigner"},
        "assigner": {"name": "TaskAlignedAssigner"},
    }
    return detection(
        folder,
        photos(ordinary, outliers),
        outliers,
        architecture="YOLOv3",
        depth_mult=0.33,
        width_mult=0.25,
        YOLOv3={"backbone": "CSPResNet", "neck": "CustomCSPPAN", "yolo_head": "PPYOLOEHead", "post_process": None},
        CustomCSPPAN={"out_channels": [768, 384, 192], "act": "swish"},
        PPYOLOEHead={**head, "nms": {"name": "MultiClassNMS"}},
        TrainReader=reader,
        TrainDataset={"data_fields": ["image", "gt_bbox", "gt_class", "is_crowd"]},
    )


def ocr(folder, name, edit, keys):
    checkout = Path(os.environ["PADDLEOCR"])
    config = yaml.safe_load((checkout / f"configs/{name}.yml").read_text())
    config["Global"].update(use_gpu=False, epoch_num=1, pretrained_model=None, save_model_dir="out", distributed=False)
    config["Optimizer"]["lr"]["warmup_epoch"] = 0
    for split in ("Train", "Eval"):
        config[split]["dataset"].update(data_dir="data", label_file_list=["data/labels.txt"])
        config[split]["loader"].update(num_workers=0, use_shared_memory=False)
    edit(config, checkout)
    (folder / "job.yml").write_text(yaml.safe_dump(config))
    return [checkout / "tools/train.py", "-c", "job.yml", "-o"], keys


def detector(folder):
    def edit(config, checkout):
        for transform in config["Train"]["dataset"]["transforms"]:
            transform.get("EastRandomCropData", {}).update(size=[160, 160])

    # Enough pages for the largest batches to fill the loader's queue, as they do in a real epoch.
    ocr_project.write_pages(folder / "data", [(256, 256)] * 238 + [(1200, 900), (100, 1500)])
    return ocr(folder, "det/PP-OCRv5/PP-OCRv5_mobile_det", edit, ["Train.loader.batch_size_per_card"])


def recogniser(folder):
    def edit(config, checkout):
        config["Global"]["character_dict_path"] = str(checkout / "ppocr/utils/en_dict.txt")

    (folder / "data").mkdir()
    ocr_project.sparse_text_page((70, 520), lines=1).save(folder / "data/line.png")
    texts = ["total"] * 38 + ["x" * 22] * 2
    (folder / "data/labels.txt").write_text("".join(f"line.png\t{text}\n" for text in texts))
    keys = ["Train.loader.batch_size_per_card", "Train.sampler.first_bs"]
    return ocr(folder, "rec/PP-OCRv5/PP-OCRv5_mobile_rec", edit, keys)


CASES = {
    "mask_rcnn": lambda folder: mask_rcnn(folder, photos(474, 3), 3),
    "ppyoloe": ppyoloe,
    "detector": detector,
    "recogniser": recogniser,
    "mask_rcnn_120": lambda folder: mask_rcnn(folder, photos(108, 6), 6),
    "mask_rcnn_44": lambda folder: mask_rcnn(folder, photos(42, 1), 1),
    "wide_resize": lambda folder: short_epoch(folder, portraits=14),
    "one_portrait": lambda folder: short_epoch(folder, portraits=1),
}
# This epoch's own peak varies with the seed by more than the target allows, so it is held to the highest of several.
SEEDS = {"one_portrait": 8}
if not importlib.metadata.version("paddlepaddle").startswith("2."):
    del CASES["ppyoloe"]


def compare(name, folder, under_cap):
    words, keys = CASES[name](folder)

    def command(batch):
        return [*words, *(f"{key}={batch}" for key in keys)]

    def dry_run(**options):
        run = python(*CLI, "dry-run", "--json", "-", *command(4), cwd=folder, **options)
        assert run.status < 2, run.err[-3000:]
        return json.loads(run.out)

    began = time.perf_counter()
    predicted = dry_run()["train"]["peak"]
    dry_seconds = time.perf_counter() - began
    run = python(*CLI, "run", *command(4), cwd=folder, timeout=3000)
    assert run.status == 0, run.err[-3000:]
    real_seconds = time.perf_counter() - began - dry_seconds
    real = as_json("report", folder / "out")["ranks"][0]["peaks"]["cpu"]
    starts = [step["t"] for step in lines(folder / "out/memsafe", "step")]
    step_seconds = float(np.mean(np.diff(starts)))
    steps = (dry_seconds - (real_seconds - len(starts) * step_seconds)) / step_seconds
    peaks = [real]
    for seed in range(1, SEEDS.get(name, 1)):
        python(*CLI, "run", *command(4), f"save_dir=out{seed}", cwd=folder, env={"TRAINING_SEED": str(seed)})
        peaks.append(as_json("report", folder / f"out{seed}")["ranks"][0]["peaks"]["cpu"])
    real = max(peaks)
    shown = " to ".join(map(format_bytes, sorted({min(peaks), real})))
    row = [name, format_bytes(predicted), shown, f"{predicted / real:.2f}", f"{steps:.1f}", ""]
    met = 0.97 <= predicted / real <= 1.15 and steps <= 15
    if under_cap:
        output = dry_run(cap=CAP)
        suggested = output["train"]["largest_batch_size"]
        env = dict(re.findall(r"(MALLOC_\w+)=(\d+)", output["verdict"]))
        larger = math.floor(suggested / 0.8) + 1
        trains = [
            python(*CLI, "run", *command(batch), cwd=folder, cap=CAP, env=env, timeout=3000).status == 0
            for batch in (suggested, larger)
        ]
        row[-1] = ", ".join(f"{batch} {'trains' if ok else 'fails'}" for batch, ok in zip((suggested, larger), trains))
        met &= trains == [True, False]
    return row, met


def main():
    results = []
    for name in [word for word in sys.argv[1:] if word in CASES] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            results.append(compare(name, Path(scratch), "--cap" in sys.argv))
    header = ["Model", "Predicted", "Real epoch", "Ratio", "Time, in steps", "Under the cap"]
    finish(header, [row for row, _ in results], all(met for _, met in results))


if __name__ == "__main__":
    main()
