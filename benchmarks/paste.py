"""Paste plus encode, 100 masks, one thread: `paste_masks_rle` against the fastest peer found, and stock."""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import cv2
import numpy as np
import pycocotools.mask
from rlemasklib import RLEMask

from benchmarks.common import best_times, finish, traced_peak
from paddle_memsafe import paste_masks_rle
from paddle_memsafe.sizes import MIB, format_bytes
from tests.support.blobs import blob_masks, log_uniform_boxes

TARGETS = {(480, 640): 0.5, (2848, 4288): 3, (9000, 13560): 10}


def peer(masks, boxes, size):
    """Resize into the rounded box, encode that, and pad the RLE. Not exact."""
    rles = []
    for mask, (x0, y0, x1, y1) in zip(masks, boxes.round().astype(int).tolist()):
        inside = cv2.resize(mask, (x1 - x0, y1 - y0)) >= 0.5
        rles.append(RLEMask.from_array(inside).pad(y0, size[0] - y1, x0, size[1] - x1).to_dict())
    return rles


def stock(masks, boxes, size):
    """Seconds, and the peak of Paddle's allocator."""
    import paddle
    from ppdet.modeling.post_process import paste_mask

    def run():
        dense = paste_mask(paddle.to_tensor(masks[:, None]), paddle.to_tensor(boxes), *size) >= 0.5
        return [pycocotools.mask.encode(np.asfortranarray(mask, np.uint8)) for mask in dense.cast("int32").numpy()]

    return best_times(run, rounds=2)[0], paddle.base.core.host_memory_stat_peak_value("Allocated", 0)


def measure(size, target):
    rng = np.random.default_rng(0)
    args = blob_masks(rng, 100), log_uniform_boxes(rng, 100, size), size
    ours, theirs = best_times(lambda: paste_masks_rle(*args), lambda: peer(*args), rounds=40 if size[0] < 999 else 5)
    peak = traced_peak(lambda: paste_masks_rle(*args))
    row = [f"{size[0]}x{size[1]}", f"{ours * 1e3:.1f} ms", format_bytes(peak), f"{theirs * 1e3:.1f} ms"]
    row += [format_bytes(traced_peak(lambda: peer(*args))), f"{theirs / ours:.1f}x", f"{target}x"]
    return args, row, theirs / ours >= target and peak <= 32 * MIB


def main():
    cv2.setNumThreads(1)
    inputs, rows, met = zip(*(measure(size, target) for size, target in TARGETS.items()))
    seconds, peak = stock(*inputs[0])
    rows[0].append(f"{seconds * 1e3:.0f} ms, {format_bytes(peak)}")
    finish(["Image", "rle", "rle peak", "Peer", "Peer peak", "Speed ratio", "Target", "Stock"], rows, all(met))


if __name__ == "__main__":
    main()
