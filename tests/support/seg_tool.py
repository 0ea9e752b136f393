"""`seg_tool.py train|val|predict ARG...` is PaddleSeg's `tools/`, which its wheel lacks. It prints the metric as RESULT."""

import argparse
import json
import sys

import det_compat  # noqa: F401  (this release of PaddleSeg concatenates scalars too)
import paddle
from paddleseg.core import evaluate, predict, train
from paddleseg.cvlibs import Config, SegBuilder
from paddleseg.models.losses import CrossEntropyLoss
from paddleseg.transforms import Compose
from paddleseg.utils import get_image_list, utils

# This release multiplies the labels by floats, which Paddle 3 refuses.
_average = CrossEntropyLoss._post_process_loss
CrossEntropyLoss._post_process_loss = lambda self, logit, label, *rest: _average(
    self, logit, label.astype("float32"), *rest
)

parser = argparse.ArgumentParser()
parser.add_argument("mode", choices=["train", "val", "predict"])
for flag in ("--config", "--model_path", "--image_path", "--resume_model"):
    parser.add_argument(flag)
for flag in ("--batch_size", "--iters"):
    parser.add_argument(flag, type=int)
for flag in ("--do_eval", "--use_ema", "--is_slide"):
    parser.add_argument(flag, action="store_true")
for flag in ("--crop_size", "--stride"):
    parser.add_argument(flag, type=int, nargs=2)
parser.add_argument("--learning_rate", type=float)
parser.add_argument("--device", default="cpu")
parser.add_argument("--save_dir", default="output")
parser.add_argument("--save_interval", type=int, default=1000)
parser.add_argument("--num_workers", type=int, default=0)
parser.add_argument("--opts", nargs="+")


def main(words):
    args = parser.parse_args(words)
    config = Config(args.config, args.learning_rate, iters=args.iters, batch_size=args.batch_size, opts=args.opts)
    builder, test_config = SegBuilder(config), config.test_config
    if args.is_slide:
        test_config.update(is_slide=True, crop_size=args.crop_size, stride=args.stride)
    utils.set_seed(0)
    paddle.set_device(args.device)
    if args.mode == "train":
        return train(
            builder.model,
            builder.train_dataset,
            val_dataset=builder.val_dataset if args.do_eval else None,
            optimizer=builder.optimizer,
            save_dir=args.save_dir,
            iters=config.iters,
            batch_size=config.batch_size,
            resume_model=args.resume_model,
            save_interval=args.save_interval,
            num_workers=args.num_workers,
            use_ema=args.use_ema,
            losses=builder.loss,
            test_config=test_config,
        )
    if args.mode == "predict":
        images, folder = get_image_list(args.image_path)
        transforms = Compose(builder.val_transforms)
        return predict(builder.model, args.model_path, transforms, images, folder, args.save_dir, **test_config)
    if args.model_path:
        utils.load_entire_model(builder.model, args.model_path)
    mean_iou, accuracy, *_ = evaluate(builder.model, builder.val_dataset, num_workers=args.num_workers, **test_config)
    return [float(mean_iou), float(accuracy)]


if __name__ == "__main__":
    print("RESULT", json.dumps(main(sys.argv[1:])))
