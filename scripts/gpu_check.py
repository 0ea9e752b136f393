"""Try the toolkit on this machine's GPU, and print a table to paste into a bug report.

python -m scripts.gpu_check

It uses whichever of Paddle and PyTorch has a GPU, takes a few minutes, and needs 4 GiB of the card. Paddle's checks of
pasting and of `dry-run` need PaddleDetection to be importable. Without a GPU, `--simulated` rehearses
it on the simulated card, which needs Paddle 3.3, and `--cpu` on the host.
"""

import argparse
import importlib.util
import json
import re
import sys
import tempfile
from pathlib import Path

import paddle_memsafe
from paddle_memsafe.sizes import GIB, MIB, format_bytes
from tests.support import simcard
from tests.support.process import CLI, ROOT, SUPPORT, python
from tests.support.reports import as_json, lines, only
from tests.support.shapes import write_shapes

WORKLOADS = ROOT / "scripts/gpu_workloads.py"
SIMULATED_CARD = 4 * GIB
HAS_GPU = {"paddle": "paddle.device.cuda.device_count()", "torch": "torch.cuda.device_count()"}


class Skipped(Exception):
    """Says why a check cannot run here."""


class Checks:
    """Each check returns whether it passed, and its figures."""

    def __init__(self, framework, where, folder):
        """`where` is `gpu`, `simulated` or `cpu`."""
        self.framework, self.device, self.folder = framework, "cpu" if where == "cpu" else "gpu", folder
        self.card = SIMULATED_CARD if where == "simulated" else 0

    def python(self, *words, **options):
        return python(*words, cwd=self.folder, **{"card": self.card, **options})

    def job(self, name, *settings):
        # On a CPU, each small tensor that is kept could pin a large hole in the heap.
        env = {"FLAGS_gpu_memory_limit_mb": "2048", "MALLOC_MMAP_THRESHOLD_": "1048576"}
        limits = {"env": env, "cap": 3 * GIB if self.device == "cpu" else 0, "card": min(self.card, 2 * GIB)}
        words = [*CLI, "run", *settings, WORKLOADS, self.framework, self.device, name]
        return self.python(*words, **(limits if name in ("leak", "too_large") else {}))

    def allocator_against_nvml(self):
        if self.device == "cpu":
            raise Skipped("no GPU")
        allocated, reserved, card = self.job("allocator").result
        text = "1 GiB adds {} allocated, {} reserved, {} on the card"
        return allocated == GIB and abs(card - reserved) < GIB / 20, text.format(
            *map(format_bytes, (allocated, reserved, card))
        )

    def leak(self):
        self.job("leak", "--set", "offload=off")  # or it would go on in host memory
        report = as_json("report", self.folder / "memsafe")
        leak, failure, steps = only(report, "leak"), only(report, "oom"), report["ranks"][0]["steps"]["train"]
        findings = lines(self.folder / "memsafe", "finding")
        warned = next(line["t"] for line in findings if (line["code"], line["severity"]) == ("leak", "warning"))
        step = sum(line["t"] <= warned for line in lines(self.folder / "memsafe", "step"))
        passed = step <= 200 and leak["holder"] == "head.statistics[...]" and failure["cause"] == "leak"
        return passed, (
            f"{format_bytes(leak['bytes_per_step'])} a step ({leak['place']}) in {leak['holder']}, at step {step}; "
            f"failure foreseen at {step + leak['steps_left']}, came at {steps}, put down to {failure['cause']}"
        )

    def no_grad_cures_it(self):
        status = self.job("leak", "--set", "no_grad=head.get_targets").status
        report = as_json("report", self.folder / "memsafe")
        leaks = [finding for finding in report["findings"] if finding["code"] == "leak"]
        return not status and not leaks, f"{report['ranks'][0]['steps']['train']} steps, {len(leaks)} warnings"

    def out_of_memory(self):
        self.job("too_large")
        finding = only(as_json("report", self.folder / "memsafe"), "oom")
        passed = (finding["device"], finding["cause"]) == (self.device, "batch-too-large")
        return passed, finding["message"].partition(". ")[0]

    def paste(self):
        require_paddledetection()
        different, total = self.job("paste").result
        return different <= total / 10_000, f"{different} of {total:,} mask pixels differ from stock's"

    def bands(self):
        run = self.job("bands")
        return run.result < 1e-3 and "ran in bands" in run.err, f"differs from the whole run by {run.result:.1e}"

    def offloading(self):
        if self.device == "cpu":
            raise Skipped("no GPU")
        small = {"env": {"FLAGS_gpu_memory_limit_mb": "256"}, "card": min(self.card, 256 * MIB)}
        stock = self.job("training", "--set", "offload=off").result
        ours = self.python(*CLI, "run", WORKLOADS, self.framework, self.device, "training", **small).result
        text = f"{format_bytes(ours['moved'])} moved a step, in {ours['seconds'] / stock['seconds']:.2f} times the time"
        return ours["moved"] > 0 and ours["weights"] == stock["weights"], text

    def dry_run(self):
        require_paddledetection()
        write_shapes(self.folder / "data/train", [(256, 384)] * 24)
        options = ["-o", "epoch=1", f"use_gpu={self.device == 'gpu'}"]
        command = [SUPPORT / "det_tool.py", "train", "-c", SUPPORT / "tiny_mask_rcnn.yml", *options]
        predicted = json.loads(self.python(*CLI, "dry-run", "--json", "-", *command).out)["train"]["peak"]
        self.python(*CLI, "run", *command)
        peaks = as_json("report", self.folder / "out")["ranks"][0]["peaks"]
        real = peaks[self.device]
        return 0.9 <= predicted / real <= 1.3, f"predicted {format_bytes(predicted)}, real {format_bytes(real)}"


def require_paddledetection():
    if not importlib.util.find_spec("ppdet"):
        raise Skipped("ppdet cannot be imported")


def row(framework, where, name):
    with tempfile.TemporaryDirectory() as folder:
        try:
            passed, figures = getattr(Checks(framework, where, Path(folder)), name)()
        except Skipped as reason:
            return "skipped", str(reason)
        except Exception as error:  # a bug report wants the other rows too
            last_error = re.findall(r"^.*(?:Error|error:).*", str(error), re.M)[-1:] or [repr(error)]
            return "FAILED", last_error[0][:300]
    return "ok" if passed else "FAILED", figures


def can_run(framework, where):
    if not importlib.util.find_spec(framework):
        return False
    if where == "simulated":
        return framework == "paddle" and simcard.can_run()
    return where == "cpu" or not python("-c", f"import {framework}; assert {HAS_GPU[framework]}").status


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    rehearsals = parser.add_mutually_exclusive_group()
    for name in ("simulated", "cpu"):
        rehearsals.add_argument(f"--{name}", dest="where", action="store_const", const=name)
    where = parser.parse_args().where or "gpu"
    usable = [name for name in HAS_GPU if can_run(name, where)]
    if not usable and where == "simulated":
        parser.error("the simulated card needs Paddle 3.3 on Linux")
    if not usable:
        parser.error("neither Paddle nor PyTorch sees a GPU in this Python")
    failed = False
    for framework in usable:
        about = Checks(framework, where, tempfile.gettempdir()).job("describe", "--set", "monitor=false").result
        print(f"\npaddle_memsafe {paddle_memsafe.__version__}, {framework} {about['version']}, {about['card']}\n")
        print("| Check | Result | Figures |\n|---|---|---|", flush=True)
        names = ["allocator_against_nvml", "leak", "no_grad_cures_it", "out_of_memory"]
        for name in names + (["paste", "bands", "offloading", "dry_run"] if framework == "paddle" else []):
            result, figures = row(framework, where, name)
            print(f"| {name.replace('_', ' ')} | {result} | {figures.replace('|', '/')} |", flush=True)
            failed |= result == "FAILED"
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
