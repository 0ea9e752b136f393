"""How shells, servers and schedulers say that a process was killed, and who says that it was for memory."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..sizes import format_bytes

__all__ = ["MEMORY_LIMITS", "kernel_facts", "memory_killer", "shows_a_kill", "was_killed"]

MEMORY_LIMITS = {
    "Exceeded job memory limit": "Slurm",
    "PBS: job killed: mem": "PBS",
    "TERM_MEMLIMIT": "LSF",
    "low on resource: memory": "Kubernetes",
    "node running low on memory": "Ray",
    "using all available RAM": "Colab",
    "notebook tried to allocate more memory": "Kaggle",
}
"""The words with which a program says that it ended a process for memory."""
_KILLED = re.compile(
    r"(?<!signal: )(?<!OOM)Killed(?! by)|(?<!via Signals\.)(?<!signal\.)SIGKILL|(?:with|due to) signal 9\b"
    r"|(?:zsh:|\] {1,4}[0-9]{1,9}) killed |status=9/KILL|Exited \(137\)|退出代码为? ?137\b"
)
_KILLED_STATUS = re.compile(r"(?:exit(?:ed with)?|return|\]) ?code\s*:?\s*(?:-9|137)\b|was sent SIGKILL", re.I)
# Not a counter at zero, a setting such as --oom-kill-disable, a state that is false, or the toolkit's own advice.
_KERNEL = re.compile(
    r"""oom[-_]kill(?![-_]disable|_allocating|s?["']?[:= ]{1,3}(?:0|null)\b)|[Oo]ut of memory: Kill"""
    r"""|(?<!is )(?<!has )(?<!for )OOMKilled(?!["']?[:= ]{1,3}[fF]alse|\}\})"""
)
_VICTIM = re.compile(r"Killed process [0-9]{1,9} \(([^()\n]{1,16})\)[^\n]{0,80}?anon-rss:([0-9]{1,15})kB")
_CGROUP = re.compile(r"Memory cgroup out of memory|constraint=CONSTRAINT_MEMCG")
_STOPPED = re.compile(r"KeyboardInterrupt|Gracefully stopping|Handling signal: (?:term|int|quit)")
_END = 600  # characters: what a process prints as it dies


def memory_killer(passages: Mapping[str, str]) -> str | None:
    """Who says that it ended a process for memory. `passages` are those of a `LogDigest`."""
    if _KERNEL.search(passages.get("kernel", "")):
        return "the kernel"
    return next((name for sign, name in MEMORY_LIMITS.items() if sign in passages.get("limit", "")), None)


def kernel_facts(passages: Mapping[str, str]) -> list[str]:
    """Sentences for what the kernel's own report of a kill adds."""
    report, facts = passages.get("kernel", ""), []
    if victims := _VICTIM.findall(report):
        name, kibibytes = victims[-1]
        facts.append(f"The process was {name}, and held {format_bytes(int(kibibytes) * 1024)}.")
    if _CGROUP.search(report):
        facts.append("The limit of a container or a job was reached, so the machine may have had room.")
    return facts


def shows_a_kill(text: str) -> bool:
    return bool(_KILLED.search(text) or _KILLED_STATUS.search(text))


def was_killed(tail: str, passages: Mapping[str, str]) -> bool:
    """Whether SIGKILL ended a process, other than one that the user had just told to stop."""
    stop = _STOPPED.search(tail, max(0, len(tail) - _END))
    if stop and not shows_a_kill(tail[: stop.start()]):
        return False
    return bool(_KILLED.search(tail[-_END:]) or _KILLED_STATUS.search(passages.get("exit", "")))
