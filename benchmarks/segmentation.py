"""PaddleSeg's steps after the network, with 150 classes at 12 MP: enlarging the logits, the argmax and the metric.

The network is one convolution, whose logits are an eighth of the image on each side. Stock needs 8 GiB.
"""

import json
import re
import sys
import time
from pathlib import Path

from benchmarks.common import finish
from paddle_memsafe.sizes import format_bytes
from tests.support.process import python

CLASSES, SIZE = 150, (3001, 4003)
MOST_MEMORY, MOST_TIME = 0.05, 1.0


def measure(is_protected):
    import det_compat  # noqa: F401
    import paddle
    import psutil
    from paddleseg.core import infer
    from paddleseg.utils import metrics

    import paddle_memsafe

    class Network(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.conv = paddle.nn.Conv2D(3, CLASSES, 1, stride=8)

        def forward(self, x):
            return [paddle.nn.functional.interpolate(self.conv(x), x.shape[2:], mode="bilinear")]

    def evaluate():
        pred, _ = infer.inference(model, image, [])
        areas.extend(area.tolist() for area in metrics.calculate_area(pred, label, CLASSES))

    paddle.seed(0)
    model, areas = Network(), []
    image, label = paddle.randn([1, 3, *SIZE]), paddle.randint(0, CLASSES, [1, 1, *SIZE])
    model.eval()
    if is_protected:
        paddle_memsafe.enable(budget="1GiB")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began = psutil.Process().memory_info().rss, time.process_time()
    with paddle.no_grad():
        evaluate()
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    print("RESULT", json.dumps({"bytes": peak - before, "seconds": time.process_time() - began, "areas": areas}))


def main():
    stock, ours = (python("-m", "benchmarks.segmentation", name).result for name in ("stock", "protected"))
    memory, seconds = (ours[key] / stock[key] for key in ("bytes", "seconds"))
    is_same = ours["areas"] == stock["areas"]
    rows = [
        ["Stock", format_bytes(stock["bytes"]), f"{stock['seconds']:.1f} s", ""],
        ["Protected", f"{format_bytes(ours['bytes'])} ({memory:.1%})", f"{seconds:.2f} times", str(is_same)],
    ]
    finish(["", "Memory", "Time", "The same areas"], rows, is_same and memory <= MOST_MEMORY and seconds <= MOST_TIME)


if __name__ == "__main__":
    measure(sys.argv[1] == "protected") if sys.argv[1:] else main()
