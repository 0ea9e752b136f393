"""Tells `run` how the ranks of `paddle.distributed.launch` failed. Only their parent can see a kill or a crash."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ....monitor.channel import Channel
from ....monitor.messages import RanksFailed
from ....monitor.resuming import may_restart
from ....runtime import Patch

__all__ = ["PATCHES"]


def _failed_container(stock: Callable[[Any], Any], pod: Any) -> Any:
    """The launcher calls this when it sees a failure, before it ends the other ranks."""
    failed = stock(pod)
    if failed and may_restart():
        Channel.shared().send(RanksFailed([rank.exit_code for rank in failed]))
    return failed


_MODULE = "paddle.distributed.launch.job.pod"
PATCHES = [Patch(_MODULE, "Pod.failed_container", "self", _failed_container, "--restarts of several ranks")]
