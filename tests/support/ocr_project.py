"""A PaddleOCR detection project on generated pages."""

import json

import numpy as np
import yaml
from PIL import Image, ImageDraw, ImageFont

from .process import CLI, SUPPORT, python

TOOL = SUPPORT / "ocr_tool.py"
PHONE_PHOTO = (3120, 4208)


def label(polygons):
    return [{"transcription": "text", "points": np.asarray(polygon).tolist()} for polygon in polygons]


def rectangle(x0, y0, x1, y1):
    return [[x0, y0], [x1, y0], [x1, y1], [x0, y1]]


def bars(rng, size):
    """A white page with dark bars for words, and the boxes that DB's post-processing makes of them."""
    page, boxes = Image.new("RGB", size[::-1], "white"), []
    thickness = min(24, size[0] // 3)
    for y in range(thickness, size[0] - 2 * thickness + 1, 190):
        for x in range(20, size[1] - 130, 410):
            box = np.array([x, y, min(size[1] - 20, x + int(rng.integers(100, 330))), y + thickness])
            ImageDraw.Draw(page).rectangle(box.tolist(), fill="black")
            boxes.append(rectangle(*(box + np.array([-1, -1, 1, 1]) * thickness // 2)))
    return page, boxes


WORDS = [
    "memory",
    "budget",
    "Invoice",
    "2048",
    "paddle",
    "Shanghai",
    "total",
    "evaluate",
    "receipt",
    "No.17",
    "quality",
]


def text_page(rng, size):
    """Lines of 12 to 64 px, scattered so that every seam crosses some."""
    page, boxes, y = Image.new("RGB", size[::-1], "white"), [], 20
    draw = ImageDraw.Draw(page)
    while y < size[0] - 110:
        height, x = int(rng.choice([12, 12, 14, 18, 28, 40, 64])), int(rng.integers(10, 200))
        font = ImageFont.load_default(height)
        while True:
            words = " ".join(rng.choice(WORDS, rng.integers(1, 4)))
            x0, y0, x1, y1 = draw.textbbox((x, y), words, font)
            if x1 > size[1] - 20:
                break
            draw.text((x, y), words, "black", font)
            boxes.append(rectangle(x0 - height / 8, y0 - height / 8, x1 + height / 8, y1 + height / 8))
            x = x1 + 3 * height + int(rng.integers(30, 300))
        y += 2 * height + 16
    return page, boxes


def sparse_text_page(size, lines, seed=0):
    """A white page with a few lines of 20 to 40 px, evenly spread from top to bottom."""
    rng, page = np.random.default_rng(seed), Image.new("RGB", size[::-1], "white")
    for y in np.linspace(10, size[0] - 60, lines):
        font, words = ImageFont.load_default(int(rng.integers(20, 41))), " ".join(rng.choice(WORDS, rng.integers(1, 4)))
        ImageDraw.Draw(page).text((rng.integers(5, max(6, size[1] - 500)), y), words, "black", font)
    return page


def write_pages(folder, sizes, draw=bars, seed=0):
    """Write `N.png` for each (height, width), and `labels.txt`."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "labels.txt").open("w") as labels:
        for index, size in enumerate(sizes):
            page, boxes = draw(rng, size)
            page.save(folder / f"{index}.png", compress_level=1)
            print(f"{index}.png", json.dumps(label(boxes)), sep="\t", file=labels)
    return folder


def write_config(folder, val=((192, 256),), train=((128, 256),) * 4, net=None, resize=None, workers=0, **more):
    """Write `folder/job.yml`. `val` and `train` are page sizes, or folders of pages."""

    def split(name, pages, transforms, keys, batch):
        pages = write_pages(folder / name, pages) if isinstance(pages, (list, tuple)) else pages
        first = [{"DecodeImage": {"img_mode": "BGR"}}, {"DetLabelEncode": None}]
        last = [{"NormalizeImage": {"order": "hwc"}}, {"ToCHWImage": None}, {"KeepKeys": {"keep_keys": keys}}]
        dataset = {"name": "SimpleDataSet", "data_dir": str(pages), "label_file_list": [str(pages / "labels.txt")]}
        loader = {"shuffle": False, "drop_last": False, "batch_size_per_card": batch, "num_workers": workers}
        return {"dataset": {**dataset, "transforms": first + transforms + last}, "loader": loader}

    targets = [*more.pop("augment", []), {"MakeBorderMap": None}, {"MakeShrinkMap": None}]
    train_keys = ["image", "threshold_map", "threshold_mask", "shrink_map", "shrink_mask"]
    config = {
        "Global": {
            "use_gpu": False,
            "epoch_num": 2,
            "log_smooth_window": 20,
            "print_batch_step": 1,
            "save_model_dir": "out",
            "save_epoch_step": 100,
            "eval_batch_step": [0, 3],
            "infer_img": str(folder / "val"),
            "save_res_path": "out/predicts.txt",
        },
        "Architecture": {"model_type": "det", "algorithm": "DB", "Backbone": net or {"name": "InkDetector"}},
        "Loss": {"name": "DBLoss"},
        "Optimizer": {},
        "PostProcess": {"name": "DBPostProcess", "box_thresh": 0.6, "unclip_ratio": 1.5},
        "Metric": {"name": "DetMetric"},
        "Train": split("train", train, targets, train_keys, 2),
        "Eval": split("val", val, [{"DetResizeForTest": resize}], ["image", "shape", "polys", "ignore_tags"], 1),
    }
    for key, value in more.items():
        config[key] = {**config.get(key, {}), **value}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "job.yml").write_text(yaml.safe_dump(config))
    return folder


def run_tool(folder, tool, *args, protected=True, settings=(), **options):
    """Run a stock tool on `folder/job.yml`, through `paddle-memsafe run` or plainly."""
    launcher = [*CLI, "run", *(f"--set={setting}" for setting in settings)] if protected else []
    return python(*launcher, TOOL, tool, "-c", "job.yml", *args, cwd=folder, **options)
