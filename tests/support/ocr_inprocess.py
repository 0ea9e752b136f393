"""Runs PaddleOCR's real evaluation loop inside the test process."""

import logging

import numpy as np
import paddle
import yaml

from . import ocr_parts

PAGE = (800, 1120)


def evaluate(folder, model=None, post_process=None, **options):
    """The stock `program.eval`, in this process. Returns the metric and the toolkit's lines."""
    import tools.program as program
    from ppocr.data import build_dataloader
    from ppocr.postprocess import build_post_process

    config, lines = yaml.safe_load((folder / "job.yml").read_text()), []
    config["Global"]["save_model_dir"] = str(folder)
    logger, handler = logging.getLogger("ppocr"), logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        loader = build_dataloader(config, "Eval", paddle.CPUPlace(), logger)
        post_process = post_process or build_post_process(config["PostProcess"])
        model = model or ocr_parts.build_model(config["Architecture"])
        metric = program.eval(model, loader, post_process, ocr_parts.Hmean(), "det", **options)
    finally:
        logger.removeHandler(handler)
    return {key: metric[key] for key in ("hmean", "digest")}, "\n".join(line for line in lines if "[memsafe]" in line)


class ByRatios:
    """Maps boxes back as EAST, SAST, PSE and FCE do: by the ratios in `shape_list`."""

    def __call__(self, predictions, shapes):
        from ppocr.postprocess.db_postprocess import DBPostProcess

        (result,) = DBPostProcess(box_thresh=0.6, unclip_ratio=1.5)(
            predictions, [[*predictions["maps"].shape[2:], 1, 1]]
        )
        return [{"points": np.asarray(result["points"]) / shapes[0, [3, 2]]}]
