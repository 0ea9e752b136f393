"""A PaddleSeg project on generated data."""

import json

import cv2
import numpy as np

from .process import CLI, SUPPORT, python

TOOL = SUPPORT / "seg_tool.py"
MODELS = {
    "UNet": {"type": "UNet"},
    "DeepLabV3P": {
        "type": "DeepLabV3P",
        "backbone": {"type": "ResNet18_vd", "output_stride": 16},
        "backbone_indices": [0, 3],
    },
    "OCRNet": {
        "type": "OCRNet",
        "backbone": {"type": "HRNet_W18_Small_V1"},
        "backbone_indices": [0],
        "ocr_mid_channels": 64,
        "ocr_key_channels": 32,
    },
    "PPLiteSeg": {"type": "PPLiteSeg", "backbone": {"type": "STDC1"}},
    "SegFormer": {"type": "SegFormer", "backbone": {"type": "MixVisionTransformer_B0"}, "embedding_dim": 32},
}
_OUTPUTS_IN_TRAINING = {"OCRNet": 2, "PPLiteSeg": 3}


def write_images(folder, name, sizes, classes):
    """Patches of colour, each with its class. `sizes` are heights and widths."""
    random, lines = np.random.default_rng(0), []
    colours = random.integers(256, size=(classes, 3), dtype=np.uint8)
    (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / f"{name}_labels").mkdir(exist_ok=True)
    for number, (height, width) in enumerate(sizes):
        label = cv2.resize(random.integers(classes, size=(9, 9), dtype=np.uint8), (width, height), None, 0, 0, 0)
        image = colours[label] // 2 + random.integers(128, size=(height, width, 3), dtype=np.uint8)
        label[:3] = 255
        lines.append(f"{name}/{number}.png {name}_labels/{number}.png\n")
        for path, values in zip(lines[-1].split(), (image, label)):
            cv2.imwrite(str(folder / path), values)
    (folder / f"{name}.txt").write_text("".join(lines))


def write_project(folder, model="PPLiteSeg", val=((96, 128),), classes=5, train=((64, 64),) * 8, **changes):
    """Writes `folder/job.yml`, for an untrained model of `MODELS`."""
    config = {"batch_size": 2, "iters": 4, "model": {**MODELS[model], "num_classes": classes}}
    for split, sizes in (("train", train), ("val", val)):
        write_images(folder / "data", split, sizes, classes)
        config[f"{split}_dataset"] = {
            "type": "Dataset",
            "dataset_root": "data",
            f"{split}_path": f"data/{split}.txt",
            "num_classes": classes,
            "mode": split,
            "transforms": [{"type": "Normalize"}],
        }
    outputs = _OUTPUTS_IN_TRAINING.get(model, 1)
    config["loss"] = {"types": [{"type": "CrossEntropyLoss"}] * outputs, "coef": [1] * outputs}
    config["optimizer"] = {"type": "SGD", "momentum": 0.9}
    config["lr_scheduler"] = {"type": "PolynomialDecay", "learning_rate": 0.01, "end_lr": 0, "power": 0.9}
    (folder / "job.yml").write_text(json.dumps({**config, **changes}))
    return folder


def run_tool(folder, mode, *args, protected=True, settings=(), **options):
    launcher = [*CLI, "run", *(f"--set={setting}" for setting in settings)] if protected else []
    return python(*launcher, TOOL, mode, "--config", "job.yml", *args, cwd=folder, **options)
