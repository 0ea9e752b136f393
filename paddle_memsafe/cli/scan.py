"""`paddle-memsafe scan`."""

from __future__ import annotations

import argparse

from ..errors import MemSafeError
from ..trainers import TRAINERS, names_of
from .flags import add_encoding, add_outputs

SUMMARY = "predict which samples will fail, before a run"
EXAMPLE = "scan -c model.yml --budget 16GiB"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", "--config", help=f"a config of {names_of(each for each in TRAINERS if each.frontend)}")
    parser.add_argument("-o", "--opt", nargs="*", action="append", metavar="K=V", help="override the config")
    parser.add_argument("--images", metavar="DIR", help="scan this folder, with no config")
    parser.add_argument("--labels", metavar="PATH", help="its label file, or a folder of VOC, ICDAR or LabelMe files")
    parser.add_argument("--budget", metavar="SIZE", help="such as 12GiB or 80%%; by default, what the device has free")
    parser.add_argument("--device", choices=["gpu", "cpu"], help="where it will run; by default, the config's device")
    parser.add_argument("--split", choices=["train", "eval", "all"], default="all", help="by default, all")
    deployed = parser.add_argument_group("for a folder that a deployed PaddleOCR model will read")
    deployed.add_argument(
        "--model",
        metavar="NAME",
        help="mobile-det, server-det, mobile-rec, server-rec, or a name such as PP-OCRv5_server_det",
    )
    deployed.add_argument("--paddleocr", type=int, choices=[2, 3], help="its major release, 3 by default")
    deployed.add_argument("--limit-side-len", metavar="N", type=int, help="as given to PaddleOCR()")
    deployed.add_argument("--limit-type", choices=["min", "max"], help="as given to PaddleOCR()")
    add_encoding(parser, "the label files")
    add_outputs(parser)
    parser.set_defaults(takes_other_words=True)  # the flags of a trainer's command line


def main(args: argparse.Namespace) -> int:
    from ..report.scans import scan_page
    from ..scan.frontends.deployed import Deployment
    from ..scan.scanner import find_limits, make_spec, run_scan
    from .output import emit
    from .progress import progress_display

    if not args.model and (args.paddleocr or args.limit_side_len is not None or args.limit_type):
        raise MemSafeError("--paddleocr, --limit-side-len and --limit-type need --model")
    deployment = Deployment(args.model, args.paddleocr or 3, args.limit_side_len, args.limit_type)
    *earlier, options = args.opt or [[]]
    spec = make_spec(
        args.config,
        options,
        images=args.images,
        labels=args.labels,
        split=args.split,
        encoding=args.encoding,
        trainer_words=args.other_words,
        deployment=deployment if args.model else None,
        earlier_options=[word for group in earlier for word in group],
        device=args.device,
    )
    limits = find_limits(spec, args.budget, args.device)
    with progress_display("Scanning") as progress:
        scan = run_scan(spec, limits, progress)
    inputs = [args.config, *(source.labels for split in spec.splits for source in split.sources)]
    return emit(scan_page(scan), args, filter(None, inputs))
