"""`paddle-memsafe dry-run`."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from ..errors import MemSafeError
from ..log import log
from ..trainers import TRAINERS, names_of
from .flags import add_outputs, add_script

SUMMARY = "measure a training's worst steps, and find the largest batch that fits"
EXAMPLE = "dry-run tools/train.py -c model.yml --eval"

_RANK_VARIABLES = ("PADDLE_TRAINERS_NUM", "PADDLE_TRAINER_ENDPOINTS", "PADDLE_CURRENT_ENDPOINT", "PADDLE_MASTER")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--budget", metavar="SIZE", help="such as 12GiB or 80%%; by default, what the device has free")
    add_outputs(parser)
    add_script(parser)


def main(args: argparse.Namespace) -> int:
    from ..integrations.shared.dry_run import SCRATCH_VARIABLE, read_outcome
    from ..monitor.channel import Channel
    from ..report.dry_runs import dry_run_page
    from ..settings import parse_assignments
    from .launcher import LAUNCHER, card_variables, split_launch
    from .output import emit
    from .scripts import script_command, script_environment
    from .supervisor import Supervisor

    command = script_command(args)
    if int(os.environ.get("PADDLE_TRAINER_ID") or 0):
        log.info("only the first rank is measured")
        return 0
    words, card = list(command.words), None
    is_distributed = words[:2] == LAUNCHER or int(os.environ.get("PADDLE_TRAINERS_NUM") or 1) > 1
    if words[:2] == LAUNCHER:
        card, words = split_launch(words[2:], os.environ)
    budget = parse_assignments([f"budget={args.budget}"]) if args.budget else {}
    measuring = replace(
        command, words=words, settings={**command.settings, **budget, "monitor": "false", "preflight": "off"}
    )

    Channel.create()  # the script would make its own, and ends too abruptly to remove it
    with tempfile.TemporaryDirectory(prefix="memsafe-") as scratch:
        environment = {key: value for key, value in script_environment(measuring).items() if key not in _RANK_VARIABLES}
        environment.update({SCRATCH_VARIABLE: scratch, "PYTHONDONTWRITEBYTECODE": "1"})
        environment.update(card_variables(card, os.environ) if card else {})
        log.info("dry-run: starting the trainer" + (f" on device {card}" if card else ""))
        child = Supervisor([sys.executable, *words], environment)
        status = child.wait()
        child.pass_on_ctrl_c()
        found = read_outcome(Path(scratch))
    ending = "it was asked to stop" if child.asked_to_stop else child.ending
    refusal = f"{words[1] if words[0] == '-m' else words[0]} could not be measured"
    if found is None:
        known = names_of(trainer for trainer in TRAINERS if trainer.dry_runs)
        raise MemSafeError(f"{refusal}: {ending if status else f'it started no {known} training'}")
    if isinstance(found, str):
        raise MemSafeError(f"{refusal}: {found}")
    if not found.has_ended:
        found.failure = ending
    if found.failure and not found.train.points:
        raise MemSafeError(f"{refusal}: while {found.activity}: {found.failure}")
    found.budget_flag = args.budget
    gaps = (
        ["the other ranks and their cards, and the buffers in which ranks exchange gradients"] if is_distributed else []
    )
    return emit(dry_run_page(found, command, gaps), args) or (2 if found.failure else 0)
