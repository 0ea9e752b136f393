"""Names the tools of the system where a run was: Linux, a container or Windows, and those of its card."""

from __future__ import annotations

from ..terms import Container
from .evidence import Evidence

__all__ = ["card_tool", "free_memory_tool", "free_the_card", "how_it_ended", "more_host_memory", "process_list_tool"]

_TASK_MANAGER = "Task Manager's Committed memory"
_CARD_TOOLS = {  # the command that shows a card's memory, and the variable that chooses a card
    None: ("nvidia-smi", "CUDA_VISIBLE_DEVICES"),
    "npu": ("npu-smi info", "ASCEND_RT_VISIBLE_DEVICES"),
    "mlu": ("cnmon", "MLU_VISIBLE_DEVICES"),
    "xpu": ("xpu-smi", "XPU_VISIBLE_DEVICES"),
    "rocm": ("rocm-smi (hy-smi on a DCU)", "HIP_VISIBLE_DEVICES"),
}


def card_tool(evidence: Evidence) -> str:
    return _CARD_TOOLS[evidence.shortage.card_family][0]


def free_the_card(evidence: Evidence) -> str:
    tool, variable = _CARD_TOOLS[evidence.shortage.card_family]
    return f"{tool}, then stop the others or choose a free card with {variable}."


def free_memory_tool(evidence: Evidence, repeating: bool = False) -> str:
    if evidence.shell.is_on_windows:
        return _TASK_MANAGER
    return "free -h -s 60" if repeating else "free -h"


def process_list_tool(evidence: Evidence) -> str:
    return "Task Manager" if evidence.shell.is_on_windows else "top"


def how_it_ended(evidence: Evidence) -> str:
    """Where the system notes why it ended a process. A container's host name is that of its pod, or its id."""
    if evidence.shell.is_on_windows:
        return "Event Viewer lists a crash, with its code and its library, under Windows Logs > Application."
    pod = evidence.shell.line(["kubectl", "describe", "pod", evidence.host or "POD"])
    docker = evidence.shell.line(["docker", "inspect", evidence.host or "CONTAINER"])
    if evidence.container is Container.KUBERNETES:
        return f"If memory ran out, the reason for the container's last state is OOMKilled: {pod}"
    if evidence.container is Container.DOCKER:
        return f"If memory ran out, the container's state has OOMKilled true: {docker}"
    if evidence.live:
        return "To see whether the kernel did it: dmesg -T | grep -i 'killed process'"
    return f"dmesg -T shows a kill by the kernel. For a container, look for OOMKilled in {pod} or {docker}"


def more_host_memory(evidence: Evidence) -> str:
    if evidence.shell.is_on_windows:
        return "Close other programs, or enlarge the paging file, which raises the commit limit."
    if evidence.container is Container.KUBERNETES:
        return "Raise resources.limits.memory in the pod's spec."
    if evidence.container is Container.DOCKER:
        return "Give the container more memory, with --memory."
    return "Free some host memory, or raise the container's or the job's limit."
