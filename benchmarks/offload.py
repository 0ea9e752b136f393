"""Offloading on the simulated card: six models train 20 steps on a fifth of what stock reserves, with stock's weights.

PADDLEOCR must be a checkout of 3.x, and PADDLEDETECTION one that runs on Paddle 3. Name cases to run only those.
`peers` compares it with recompute and with moving everything, on several card sizes, and times a training that fits.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks import dry_run as cases
from benchmarks import dry_run_card
from benchmarks.common import finish
from paddle_memsafe.sizes import GIB, format_bytes
from tests.support import ocr_project
from tests.support.process import CLI, ROOT, SUPPORT, python
from tests.support.shapes import write_shapes

STEPS = 20
LARGE = 8 * GIB
MOST_MOVED, MOST_HELD, MOST_TIME = 1.5, 1.2, 1.02
MEASURED = ROOT / "benchmarks/offload_measured.py"


def detection(folder, batch, **changes):
    """PaddleDetection's checkout, on upright and lying photos. The optimizer is momentum, as in most stock configs."""
    write_shapes(folder / "data/train", cases.photos(STEPS * batch + 2, 0))
    base = (SUPPORT / "tiny_mask_rcnn.yml").read_text()
    (folder / "base.yml").write_text(base.replace("AdamW, weight_decay: 0.0001", "Momentum, momentum: 0.9"))
    (folder / "job.yml").write_text(json.dumps({**changes, "_BASE_": ["base.yml"], "epoch": 1}))
    (folder / "tool.py").write_text(dry_run_card.FROM_A_CHECKOUT.format(checkout=os.environ["PADDLEDETECTION"]))
    return ["tool.py", "train", "-c", "job.yml", "-o", "use_gpu=true", f"TrainReader.batch_size={batch}"]


def mask_rcnn(folder):
    """The first two stages of ResNet-50."""
    resize = {"RandomResize": {"target_size": [[side, 160] for side in range(80, 104, 4)], "interp": 1}}
    reader = {"sample_transforms": [{"Decode": {}}, resize, *cases.PREPARE]}
    return detection(folder, 8, ResNet={"depth": 50}, TrainReader=reader)


def ppyoloe(folder):
    cases.ppyoloe(folder, 3, 1, sides=(160, 192, 224))
    config = json.loads((folder / "job.yml").read_text())
    return detection(folder, 16, **{**config, "width_mult": 0.125, "depth_mult": 1.33})


def rt_detr(folder):
    layer = {"name": "TransformerLayer", "d_model": 32, "nhead": 4, "dim_feedforward": 64, "dropout": 0.0}
    resize = {"BatchRandomResize": {"target_size": [320, 352], "random_size": True, "keep_ratio": False}}
    boxes = [{"NormalizeBox": {}}, {"BboxXYXY2XYWH": {}}]
    parts = {"backbone": "CSPResNet", "neck": "HybridEncoder", "transformer": "RTDETRTransformer"}
    return detection(
        folder,
        4,
        architecture="DETR",
        hidden_dim=32,
        use_focal_loss=True,
        depth_mult=1.33,
        width_mult=0.125,
        DETR={**parts, "detr_head": "DINOHead", "post_process": "DETRPostProcess"},
        HybridEncoder={"hidden_dim": 32, "use_encoder_idx": [2], "encoder_layer": layer},
        RTDETRTransformer={"num_queries": 50, "num_decoder_layers": 3, "nhead": 4, "dim_feedforward": 64},
        DINOHead={"loss": {"name": "DINOLoss", "use_vfl": True, "matcher": {"name": "HungarianMatcher"}}},
        TrainReader={"sample_transforms": [{"Decode": {}}], "batch_transforms": [resize, *boxes, *cases.PREPARE]},
        TrainDataset={"data_fields": ["image", "gt_bbox", "gt_class", "is_crowd"]},
    )


def ocr(folder, words, keys, batch, line, edit):
    config = yaml.safe_load((folder / "job.yml").read_text())
    edit(config["Train"])
    config["Global"]["seed"] = 1
    (folder / "job.yml").write_text(yaml.safe_dump(config))
    (folder / "data/labels.txt").write_text(line * (STEPS * batch))
    return [*words, *(f"{key}={batch}" for key in keys)]


def detector(folder):
    """PP-OCRv5's mobile detector. Weights, gradients and momentum take 42 MiB, so the crops must be large."""

    def edit(config, checkout):
        config["Optimizer"] = {"name": "Momentum", "momentum": 0.9, "lr": {"name": "Const", "learning_rate": 0.001}}
        dry_run_card.without_evaluation(config)
        crop = {"EastRandomCropData": {"size": [288, 288], "keep_ratio": True}}
        unseeded = {"IaaAugment", "CopyPaste"}
        transforms = [each for each in config["Train"]["dataset"]["transforms"] if unseeded.isdisjoint(each)]
        config["Train"]["dataset"]["transforms"] = [crop if each.keys() == crop.keys() else each for each in transforms]

    line = (ocr_project.write_pages(folder / "data", [(256, 256)]) / "labels.txt").read_text()
    words, keys = cases.ocr(folder, "det/PP-OCRv5/PP-OCRv5_mobile_det", edit, ["Train.loader.batch_size_per_card"])
    return ocr(folder, [*words, "Global.use_gpu=true"], keys, 8, line, lambda train: None)


def recogniser(folder):
    words, keys = dry_run_card.recogniser(folder)
    return ocr(folder, words, keys, 16, "line.png\ttotal\n", lambda train: train["sampler"].update(scales=[[192, 32]]))


FIT = f"""
import os, numpy as np, paddle, paddle_memsafe
paddle.seed(0)
rng = np.random.default_rng(0)
images, labels = rng.normal(size=(8, 3, 32, 32)).astype("float32"), rng.integers(10, size=(8, 1))
class Data(paddle.io.Dataset):
    def __len__(self): return 48 * {STEPS}
    def __getitem__(self, index): return images[index % 8], labels[index % 8]
nn, Block = paddle.nn, paddle.vision.models.resnet.BasicBlock
layers = [nn.Conv2D(3, 16, 3, padding=1), nn.BatchNorm2D(16), nn.ReLU(), *(Block(16, 16) for _ in range(9))]
for width in (32, 64):
    layers.append(Block(width // 2, width, 2, nn.Conv2D(width // 2, width, 1, 2)))
    layers += [Block(width, width) for _ in range(8)]
network = nn.Sequential(*layers, nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(64, 10))
model = paddle.Model(network)
model.prepare(paddle.optimizer.Momentum(0.01, parameters=network.parameters()), paddle.nn.CrossEntropyLoss())
callbacks = [paddle_memsafe.MemSafeCallback()] if os.environ["CALLBACK"] else []
model.fit(Data(), batch_size=48, shuffle=False, verbose=0, callbacks=callbacks)
"""


def model_fit(folder):
    """ResNet-56 for 32x32 images. Only the callback protects it."""
    (folder / "fit.py").write_text(FIT)
    return ["fit.py"]


CASES = {each.__name__: each for each in (mask_rcnn, ppyoloe, rt_detr, detector, recogniser, model_fit)}


def train(folder, words, card, *settings, protected=True, **env):
    """What `offload_measured.py` found, or None if the card was too small."""
    uses_callback = protected and words == ["fit.py"]
    launcher = [*CLI, "run", "--set=preflight=off", *settings] if protected and not uses_callback else []
    env = {**dry_run_card.QUICK_HEAP, "CALLBACK": "1" * uses_callback, **env}
    run = python(*launcher, MEASURED, *words, cwd=folder, card=card, env=env, timeout=3000)
    if run.status and "memory on simcard" in run.err:
        return None
    return run.result


def on_a_fifth(name, folder):
    """If a fifth is too little, which misses the target, the row shows the first larger share that is enough."""
    words = CASES[name](folder)
    stock = train(folder, words, LARGE, protected=False)
    for parts in (5, 4, 3):
        card = stock["reserved"] // parts
        if ours := train(folder, words, card):
            break
    stock_fails = not train(folder, words, card, protected=False)
    row = [name, format_bytes(stock["reserved"]), f"1/{parts}", "fails" if stock_fails else "trains"]
    if not ours:
        return [*row, "fails", "", ""], False
    moved, is_same = ours["moved"] / (stock["allocated"] - card), ours["weights"] == stock["weights"]
    held = ours["host"] / ours["moved"]
    row += [f"{ours['steps']} steps, {'identical' if is_same else 'DIFFERENT'}", f"{moved:.2f}", f"{held:.2f}"]
    is_saved = parts == 5 and stock_fails and is_same and ours["steps"] >= STEPS
    return row, is_saved and moved <= MOST_MOVED and held <= MOST_HELD


def peers(folder):
    """Two steps of the recogniser. Moved bytes are over what did not fit: stock's tensors, less the card."""
    words = recogniser(folder)
    stock = train(folder, words, LARGE, protected=False, STEPS="2")
    rows, met = [], True
    for share in (0.8, 0.5, 0.25):
        card = int(share * stock["allocated"])
        ours = train(folder, words, card, STEPS="2")
        everything = train(folder, words, card, protected=False, STEPS="2", MOVE_EVERYTHING="1")
        recomputed = train(folder, words, card, "--set=offload=off", "--set=recompute=true", STEPS="2")
        ratios = [run and run["moved"] / (stock["allocated"] - card) for run in (ours, everything)]
        rows.append([f"{share:.0%} of stock's tensors", *(f"{ratio:.2f}" if ratio else "fails" for ratio in ratios)])
        rows[-1].append("trains" if recomputed else "fails")
        met &= bool(ours) and ratios[0] <= MOST_MOVED and ours["weights"] == stock["weights"]
    fitting = train(folder, [*words, "Global.epoch_num=5"], stock["allocated"] * 3 // 2, STEPS="91", ALTERNATE="1")
    rows.append(["150%", f"{fitting['moved']} bytes, in {fitting['time']:.3f} times the time", "", ""])
    met &= not fitting["moved"] and fitting["time"] <= MOST_TIME
    return finish(["Card", "Offloading moves", "Moving everything", "Recompute"], rows, met)


def main():
    results = []
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            if name == "peers":
                return peers(Path(scratch))
            results.append(on_a_fifth(name, Path(scratch)))
            print(json.dumps(results[-1][0]), flush=True)
    header = [
        "Model",
        "Stock reserves",
        "Card",
        "Stock",
        "Offloaded",
        "Moved, over what did not fit",
        "Host, over moved",
    ]
    return finish(header, [row for row, _ in results], all(met for _, met in results))


if __name__ == "__main__":
    main()
