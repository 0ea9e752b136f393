"""The largest batch that `dry-run` gives on a simulated card, against whole epochs under `run` on that card.

PADDLEOCR must be a checkout of 3.x, and PADDLEDETECTION one that runs on Paddle 3. Name cases to run only those.
The batch that `dry-run` gives must train, and the smallest of which it is less than 85% must fail. `--largest` finds
the largest that trains, which takes longer.
"""

import json
import math
import os
import re
import sys
import tempfile
from pathlib import Path

from benchmarks import dry_run as cases
from benchmarks.common import finish
from paddle_memsafe.sizes import MIB, format_bytes
from tests.support import ocr_project
from tests.support.process import CLI, python

SHARE = 0.85
PAGES, LINES = 48, 240  # PaddleDetection has the data sets of `dry_run.py`
# The simulated card computes on the host. A heap that keeps its pages makes that quicker.
QUICK_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 * MIB), "MALLOC_TRIM_THRESHOLD_": str(1024 * MIB)}
# Only lane detection needs imgaug, which needs NumPy 1.
FROM_A_CHECKOUT = """
import sys, unittest.mock
sys.path.insert(0, {checkout!r})
for name in ("", ".augmenters", ".augmentables", ".augmentables.lines", ".augmentables.segmaps"):
    sys.modules["imgaug" + name] = unittest.mock.MagicMock()
import det_tool
det_tool.main()
"""


def mask_rcnn(folder):
    words, keys = cases.mask_rcnn(folder, cases.photos(474, 3), 3, sides=(38, 40, 42, 44, 46, 48), longest=80)
    return [*words, "use_gpu=true"], keys


def ppyoloe(folder):
    words, keys = cases.ppyoloe(folder, sides=(96, 128))
    checkout = os.environ["PADDLEDETECTION"]  # the assigners of the PyPI release fail on Paddle 3
    (folder / "tool.py").write_text(FROM_A_CHECKOUT.format(checkout=checkout))
    return ["tool.py", *words[1:], "use_gpu=true"], keys


def without_evaluation(config):
    config["Eval"] = None
    config["Global"]["eval_batch_step"] = 1_000_000


def detector(folder):
    def edit(config, checkout):
        config["Architecture"]["Neck"]["out_channels"] = 32
        without_evaluation(config)
        for transform in config["Train"]["dataset"]["transforms"]:
            transform.get("EastRandomCropData", {}).update(size=[64, 64])

    ocr_project.write_pages(folder / "data", [(256, 256)] * (PAGES - 2) + [(600, 450), (100, 750)])
    words, keys = cases.ocr(folder, "det/ch_ppocr_v2.0/ch_det_mv3_db_v2.0", edit, ["Train.loader.batch_size_per_card"])
    return [*words, "Global.use_gpu=true"], keys


def recogniser(folder):
    def edit(config, checkout):
        config["Global"]["character_dict_path"] = str(checkout / "ppocr/utils/en_dict.txt")
        config["Architecture"].update(
            algorithm="CRNN",
            Backbone={"name": "MobileNetV3", "scale": 0.5, "model_name": "small", "small_stride": [1, 2, 2, 2]},
            Neck={"name": "SequenceEncoder", "encoder_type": "fc", "hidden_size": 48},
            Head={"name": "CTCHead"},
        )
        config["Loss"] = {"name": "CTCLoss"}
        config["Train"]["sampler"].update(scales=[[48, 32], [56, 32], [64, 32]], fix_bs=True)
        labels = [{"CTCLabelEncode": None}, {"KeepKeys": {"keep_keys": ["image", "label", "length"]}}]
        config["Train"]["dataset"]["transforms"] = [{"DecodeImage": {"img_mode": "BGR"}}, *labels]
        without_evaluation(config)

    (folder / "data").mkdir()
    ocr_project.sparse_text_page((70, 520), lines=1).save(folder / "data/line.png")
    texts = ["total"] * (LINES - 2) + ["abcdefghijk"] * 2
    (folder / "data/labels.txt").write_text("".join(f"line.png\t{text}\n" for text in texts))
    keys = ["Train.loader.batch_size_per_card", "Train.sampler.first_bs"]
    words, keys = cases.ocr(folder, "rec/PP-OCRv5/PP-OCRv5_mobile_rec", edit, keys)
    return [*words, "Global.use_gpu=true"], keys


CASES = {  # with the sizes of the cards, in MiB
    "mask_rcnn": (mask_rcnn, (44, 58, 74)),
    "ppyoloe": (ppyoloe, (130, 180, 240)),
    "detector": (detector, (30, 42, 56)),
    "recogniser": (recogniser, (40, 58, 80)),
}


class Training:
    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.words, self.keys = CASES[name][0](folder)

    def run(self, launcher, batch, card):
        options = [f"{key}={batch}" for key in self.keys]
        return python(*launcher, *self.words, *options, cwd=self.folder, card=card, env=QUICK_HEAP)

    def trains(self, batch, card):
        settings = ["--set", "monitor=false", "--set", "preflight=off", "--set", "offload=off"]
        run = self.run([*CLI, "run", *settings], batch, card)
        assert run.status == 0 or "memory on simcard" in run.err + run.out, run.err[-3000:]
        return run.status == 0

    def compare(self, card):
        run = self.run([*CLI, "dry-run", "--json", "-", "--set", "offload=off"], 2, card)
        assert run.status < 2, run.err[-3000:]
        output = json.loads(run.out)
        given, budget = output["train"]["largest_batch_size"], output["budget"]
        assert given, output["verdict"]
        is_safe, larger = self.trains(given, card), math.floor(given / SHARE) + 1
        is_near = not self.trains(larger, card)
        tried = " ".join(re.findall(r"training on a batch of (\d+)", run.err))
        row = [self.name, format_bytes(card), format_bytes(budget), tried]
        row += [f"{given} {'trains' if is_safe else 'fails'}", f"{larger} {'fails' if is_near else 'trains'}"]
        if "--largest" in sys.argv:
            row.append(next((batch for batch in range(larger - 1, given, -1) if self.trains(batch, card)), given))
        print(*row, sep=" | ", flush=True)
        return row, is_safe and is_near and budget <= card


def main():
    results = []
    for name in [word for word in sys.argv[1:] if word in CASES] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            training = Training(name, Path(scratch))
            results += [training.compare(size * MIB) for size in CASES[name][1]]
    header = ["Model", "Card", "Budget", "Batches tried", "The batch given", "The batch to beat"]
    header += ["Largest that trains"] * ("--largest" in sys.argv)
    finish(header, [row for row, _ in results], all(met for _, met in results))


if __name__ == "__main__":
    main()
