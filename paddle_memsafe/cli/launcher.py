"""What `paddle.distributed.launch` would start as its first rank: which script, and on which card."""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections.abc import Mapping, Sequence

from ..errors import MemSafeError

__all__ = ["LAUNCHER", "card_variables", "split_launch"]

LAUNCHER = ["-m", "paddle.distributed.launch"]
_PRINT_PLUG_INS = "import paddle; print('plug-ins:', *paddle.device.get_all_custom_device_type() or ())"
_VISIBLE = {"gpu": ["CUDA_VISIBLE_DEVICES"], "xpu": ["XPULINK_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES"]}


def split_launch(words: Sequence[str], environment: Mapping[str, str]) -> tuple[str | None, list[str]]:
    """From the words after the launcher's name: the first card that they choose, and the script with its arguments."""
    script = next((index for index, word in enumerate(words) if word.endswith(".py")), None)
    if script is None:
        raise MemSafeError(f"{LAUNCHER[1]} was given no Python script, so there is nothing to measure")
    parser = argparse.ArgumentParser(prog=LAUNCHER[1], add_help=False)
    parser.add_argument("--devices", "--gpus", "--npus", "--xpus")
    devices = environment.get("PADDLE_DEVICES") or parser.parse_known_args(words[:script])[0].devices
    return devices.split(",")[0].strip() if devices else None, list(words[script:])


def card_variables(card: str, environment: Mapping[str, str], plug_ins: Sequence[str] | None = None) -> dict[str, str]:
    """The variables that put Paddle on `card`.

    The launcher looks for that name among the visible devices, and gives the rank its place in their list.
    """
    plug_ins = _installed_plug_ins() if plug_ins is None else plug_ins
    has_xpus = any(name in environment for name in _VISIBLE["xpu"])
    kinds, variables = [*plug_ins, *(["xpu", "gpu"] if has_xpus else ["gpu", "xpu"])], {}
    for kind in kinds:
        names = _VISIBLE.get(kind, [f"{kind.upper()}_VISIBLE_DEVICES"])
        name = next((name for name in names if environment.get(name, "all") != "all"), None)
        if name is None and card.isdigit():
            variables[f"FLAGS_selected_{kind}s"] = card
        elif name and card in (visible := environment[name].split(",")):
            variables[f"FLAGS_selected_{kind}s"] = str(visible.index(card))
        elif kind == kinds[0]:  # the one that the launcher uses
            cause = f"is not in {name}={environment[name]}" if name else "is not a number"
            raise MemSafeError(f"{LAUNCHER[1]} would refuse device {card!r}, which {cause}")
    return variables


def _installed_plug_ins() -> list[str]:
    """Paddle reads its choice of card as it is imported, so another process must ask for the plug-ins' names."""
    output = subprocess.run([sys.executable, "-c", _PRINT_PLUG_INS], capture_output=True, check=False).stdout
    return output.partition(b"plug-ins:")[2].partition(b"\n")[0].decode().split()
