"""`seg_jobs.py MIB` evaluates and predicts in a PaddleSeg project three times: twice with only MIB to spare, then freely.

The first and the last are stock. For each it prints the mIoU and the accuracy, or the name of the error.
"""

import json
import resource
import sys

import paddle
import psutil
import seg_tool
from paddleseg.cvlibs import Config, SegBuilder

import paddle_memsafe

WORDS = ["--config", "job.yml", "--model_path", "model.pdparams"]


def save_weights():
    """A step in training mode sets the statistics of batch norm, so that the classes differ from pixel to pixel."""
    paddle.seed(0)
    builder = SegBuilder(Config("job.yml"))
    for layer in builder.model.sublayers():
        if hasattr(layer, "_momentum"):
            layer._momentum = 0.0
    with paddle.no_grad():
        builder.model(paddle.to_tensor([builder.train_dataset[index]["img"] for index in range(2)]))
    paddle.save(builder.model.state_dict(), "model.pdparams")


def limited(stock, spare):
    """The limit begins once the model is loaded."""

    def load(model, path):
        stock(model, path)
        if spare:
            resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + spare, hard))

    return load


def evaluate_and_predict(name, spare):
    seg_tool.utils.load_entire_model = limited(stock_load, spare)
    try:
        metric = seg_tool.main(["val", *WORDS])
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
        seg_tool.main(["predict", *WORDS, "--image_path", "data/val/0.png", "--save_dir", name])
    except MemoryError as error:
        return type(error).__name__
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
    return metric


if __name__ == "__main__":
    (soft, hard), stock_load = resource.getrlimit(resource.RLIMIT_DATA), seg_tool.utils.load_entire_model
    save_weights()
    results = {"limited": evaluate_and_predict("limited", int(sys.argv[1]) << 20)}
    paddle_memsafe.enable()
    seg_tool.evaluate, seg_tool.predict = (
        getattr(sys.modules["paddleseg.core"], name) for name in ("evaluate", "predict")
    )
    results["protected"] = evaluate_and_predict("protected", int(sys.argv[1]) << 20)
    paddle_memsafe.disable()
    results["stock"] = evaluate_and_predict("stock", 0)
    print("RESULT", json.dumps(results))
