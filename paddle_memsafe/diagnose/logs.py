"""From a skimmed log to findings, by the rules of the live post-mortem."""

from __future__ import annotations

import re
from dataclasses import replace

from ..findings import Finding, leak_on
from ..records.lines import Setup
from ..records.reader import Record
from ..settings import Settings
from ..shortages import Reporter, Shortage
from ..terms import Code, DeviceKind, Phase, RunState, Severity
from ..traces import Trace
from ..trainers import TRAINERS
from .advice import choices, find_outliers, record_next_run, restart_by_itself
from .causes import explain_shortage
from .commands import RunCommand, launched_command
from .crash_codes import Crash, last_crash_in
from .crashes import process_crashed
from .deaths import process_killed, shared_memory_full, with_likely_causes, worker_killed
from .evidence import Evidence
from .frames import phase_in, phase_in_prose
from .kills import MEMORY_LIMITS, kernel_facts, memory_killer, was_killed
from .last_sizes import described_sizes
from .log_origin import container_of_log, shell_of_log
from .logged_errors import logged_shortage, logged_shortage_places, logged_trace
from .logged_leaks import logged_leak
from .logtext import Failure, LogDigest
from .programs import KNOWN
from .progress import Progress, has_progress
from .runs import evidence_of_record
from .system_tools import free_memory_tool, how_it_ended, more_host_memory
from .time_limits import time_limit_in

__all__ = ["diagnose_log", "evidence_at_end"]

_WORKER = re.compile(
    r"DataLoader (?:process|worker) (?:\(pid ([0-9]{1,9})\) )?(?:exited )?is killed by signal(?::\s*(Killed|Bus|\w))?".replace(
        " ", r"\s*"
    )
)
_BUS = re.compile(r"Unexpected\s*bus\s*error\s*encountered\s*in|unable to write to file </torch_", re.I)
_MAPPING = re.compile(r"Memory\s*map\s*failed\s*when\s*create\s*shared\s*memory")
_FOR_MEMORY = "The log says that {} killed it, for lack of host memory."
_TRACEBACK = re.compile(r"(?<!C\+\+ )Traceback \(most")
_FRAME = re.compile(r"""(?:File ")?[^\s"]{0,300}\.py(?:"?,\s*line\s*[0-9]+|:[0-9]+, in | in )""")
_ADAPTER_FOLDERS = {module.partition(".")[0] for trainer in TRAINERS for module in trainer.adapters.values()}
_ADAPTERS = [f"integrations.{folder}" for folder in (*_ADAPTER_FOLDERS, "shared.deployed")]
_ON_A_CARD = re.compile(r"CUDAExecutionProvider|providers/cuda|(?:device|Device)\W{1,4}(?:gpu|cuda|GPU)")
_PINNING = re.compile(r"pinned_allocator\.cc|cudaHostAlloc")
# What an error that was pasted without its traceback may still say of the call that failed.
_CALL = re.compile(
    r"os\.fork\(\)|\[ONNXRuntimeError\]|\[E:onnxruntime|ultra_infer/|\(EngineCore|Exception from the '\w{1,9}' worker"
)
_END = 600  # characters: what a process prints as it dies
_STALL = (
    "Paddle's warning that bvar is busy means that one of its threads got no time to run for seconds. "
    "That happens when host memory is nearly gone and the machine swaps, and also when its cores are overloaded."
)


def diagnose_log(digest: LogDigest, record: Record | None = None) -> list[Finding]:
    """At most one finding for each way that the log shows memory failing, and one for a leak.

    `record` is the one that the log names. A process that is killed prints nothing, so only that has its last sizes.
    """
    at_end = evidence_at_end(digest, record)
    if digest.failure:
        progress = digest.failure.progress
        if not progress.settings and progress.command == digest.progress.command:
            progress.settings = digest.progress.settings  # standard error may have been put after the output
        evidence = _evidence_of(digest.failure, digest, record)
        leak = logged_leak(digest.failure.progress.memory, evidence)
        findings = [explain_shortage(replace(evidence, leak=leak))]
    else:
        findings, leak = [], logged_leak(digest.progress.memory, at_end)
    if death := _recorded_death(digest, record) or _crash(digest, at_end) or _death(digest, at_end):
        findings.append(death.for_command(at_end.words, at_end.shell))
    elif not findings and _ends_in_a_stall(digest):
        findings.append(_stall(at_end).for_command(at_end.words, at_end.shell))
    return findings + ([leak] if leak else [])


def _evidence_of(failure: Failure, digest: LogDigest, record: Record | None) -> Evidence:
    """From the failing traceback and what came before it. Later text may be of another run, or of the shell."""
    earlier, error = _split_at_error(failure.before)
    shortage = logged_shortage(error + _TRACEBACK.split(failure.after)[0])
    assert shortage
    if shortage.is_onnx_runtime and _ON_A_CARD.search(failure.before):
        shortage = replace(shortage, device=DeviceKind.GPU)
    if shortage.reporter is Reporter.DRIVER and _PINNING.search(failure.before[-300:] + failure.after[:600]):
        shortage = Shortage(DeviceKind.CPU, reporter=Reporter.PINNED)
    text, progress = error + failure.after[:200].partition("\n")[0], failure.progress
    trace = logged_trace(text)
    phase = phase_in(logged_trace(error)) or _phase_by_progress(progress)
    if phase is None and not (trace.has(file=".") or progress.command):
        phase = phase_in_prose(earlier + failure.after)
    # What was reserved at the last training step says nothing of a step that needs much more.
    steady = (shortage.requested or 0) < (0.05 if phase == Phase.TRAIN else 0.01) * (shortage.used or 0)
    command = progress.command if _is_command_of(progress.command, error) else launched_command(failure.after)
    evidence = Evidence(
        shortage,
        trace,
        phase,
        steps_done=progress.step if phase == Phase.TRAIN else None,
        own=progress.reserved if steady else None,
        setup=_logged_setup(progress, command, trace),
        command=command,
        config=progress.config,
        other_text=earlier + failure.after,
    )
    return _placed(evidence, digest, record, text)


def _logged_setup(progress: Progress, command: RunCommand | None, trace: Trace) -> Setup | None:
    """The toolkit's settings, if the log shows that it was on. What the log leaves out is taken to be the default."""
    if not (progress.settings or (command and command.was_protected) or trace.own_frames(*_ADAPTERS)):
        return None
    given = command.settings if command else {}
    return Setup(protecting=True, settings={**Settings().as_text(), "budget": "unknown", **given, **progress.settings})


def _split_at_error(before: str) -> tuple[str, str]:
    """The text before the failing error, and the part of that error which comes before its last message."""
    headers = [match.start() for match in _TRACEBACK.finditer(before)]
    frames = [match.start() for match in _FRAME.finditer(before, headers[-1] if headers else 0)]
    if frames and not has_progress(before[frames[-1] :]):  # otherwise the run outlived that traceback
        start = headers[-1] if headers else frames[0]
    else:
        calls = [match.start() for match in _CALL.finditer(before, max(0, len(before) - 2 * _END))]
        places = [*logged_shortage_places(before), *calls]
        start = min((place for place in places if not has_progress(before[place:])), default=len(before))
    return before[:start], before[start:]


def _phase_by_progress(progress: Progress) -> Phase | None:
    if progress.evaluating:
        return Phase.EVAL
    by_command = phase_in(logged_trace(" ".join(progress.command.words))) if progress.command else None
    has_trained = progress.step or progress.has_step_line  # a preamble alone may be of an evaluation
    return by_command or (Phase.TRAIN if has_trained else None)


def _is_command_of(command: RunCommand | None, frames: str) -> bool:
    """A log may show other commands too. A whole traceback starts in the script that was run."""
    if not command:
        return False
    scripts = [word.rpartition("/")[2] for word in command.words if word.endswith(".py")]
    return "in <module>" not in frames or any(script in frames for script in scripts)


def evidence_at_end(digest: LogDigest, record: Record | None = None) -> Evidence:
    """For a process that died or stalled, and so left no traceback."""
    progress = digest.progress
    evidence = Evidence(
        Shortage(DeviceKind.CPU),
        phase=_phase_by_progress(progress),
        steps_done=progress.step,
        setup=_logged_setup(progress, progress.command, Trace()),
        command=progress.command or launched_command(digest.tail),
        config=progress.config,
        other_text=digest.tail,
    )
    return _placed(evidence, digest, record)


def _placed(evidence: Evidence, digest: LogDigest, record: Record | None, error: str = "") -> Evidence:
    """With the shell and the container of the run. `error` is the text of its traceback."""
    if record:
        command = evidence.command or evidence_of_record(record).command
        return replace(evidence, command=command).recorded_in(record.header)
    text = "\n".join([digest.passages.get("record", ""), error, evidence.other_text])
    typed = digest.progress.command
    shell = typed.shell if typed and typed.shell.is_on_windows else shell_of_log(text)
    command = evidence.command and replace(evidence.command, shell=shell)
    return replace(evidence, command=command, shell=shell, container=container_of_log(text))


def _final_crash(digest: LogDigest) -> Crash | None:
    """Python also prints faults that a library goes on to handle, so no step may follow."""
    crash, end = last_crash_in(digest.tail) or (None, 0)
    return None if has_progress(digest.tail[end:]) else crash


def _crash(digest: LogDigest, evidence: Evidence) -> Finding | None:
    """A crash that follows a failed allocation needs no finding of its own."""
    crash = _final_crash(digest)
    if crash is None or (digest.failure and digest.failure.progress.step == digest.progress.step):
        return None
    own_words = digest.tail.rpartition(Code.PROCESS_CRASHED)[2]
    return process_crashed(evidence, crash, None, described_sizes(own_words))


def _recorded_death(digest: LogDigest, record: Record | None) -> Finding | None:
    """None if the record shows no death."""
    if record is None or record.state not in (RunState.KILLED, RunState.FAILED):
        return None
    deaths = [found for found in record.findings if found.code in (Code.PROCESS_KILLED, Code.PROCESS_CRASHED)]
    if not deaths or deaths[-1].code == Code.PROCESS_CRASHED or deaths[-1].details.get("signal"):
        return deaths[-1] if deaths else None
    # Nothing saw the process end, but the log may tell how it did.
    evidence, sizes = evidence_of_record(record), record.last_sizes()
    leak = leak_on(DeviceKind.CPU, record.findings)
    if crash := _final_crash(digest):
        return process_crashed(evidence, crash, record.last_step, sizes, (), leak)
    if killer := memory_killer(digest.passages):
        death = process_killed(evidence, record.last_step, sizes, 9, leak=leak)
        return replace(death, message=f"{_FOR_MEMORY.format(killer)} {death.message}")
    return time_limit_in(digest.tail) or deaths[-1]


def _ends_in_a_stall(digest: LogDigest) -> bool:
    """Whether no step followed the last stall, nor an error other than the loader's giving up."""
    _, stall, rest = digest.tail.rpartition("bvar is busy")
    is_outlived = has_progress(rest) or ("DataLoader" not in rest and ("Error" in rest or len(rest) > _END))
    return bool(stall) and not is_outlived


def _death(digest: LogDigest, evidence: Evidence) -> Finding | None:
    passages = digest.passages
    worker = _WORKER.search(passages.get("worker", ""))
    if _MAPPING.search(passages.get("bus", "")):
        return shared_memory_full(evidence, "A loader worker could not map shared memory for a batch.")
    if _BUS.search(passages.get("bus", "")) or (worker and worker[2] == "Bus"):
        return shared_memory_full(evidence, "A loader worker died of a bus error.")
    killer = memory_killer(passages)
    if not killer and (timed_out := time_limit_in(digest.tail)):
        return timed_out
    if worker and worker[2] in (None, "Killed"):
        death = worker_killed(evidence, int(worker[1] or 0), 9 if worker[2] else None)
    elif killer or was_killed(digest.tail, passages):
        death = process_killed(evidence, None, {}, 9)
    else:
        return None
    message, proof = f"{death.message} {_FOR_MEMORY.format(killer)}", None
    if killer in MEMORY_LIMITS.values():  # these need not send SIGKILL
        message = f"{killer} ended the process, for lack of host memory."
    elif killer:
        message = " ".join([message, *kernel_facts(passages)])
    else:
        message = f"{death.message} That is nearly always the kernel, out of host memory."
        proof = how_it_ended(evidence)
    if "bvar is busy" in digest.tail:
        message += f" {_STALL}"
    usual = next((known.usual_kill for known in KNOWN if known.usual_kill and known.usual_kill.model in passages), None)
    if usual and evidence.phase not in (Phase.EVAL, Phase.PREDICT) and not evidence.program.is_deployed:
        fix = f"Find the label: {find_outliers(evidence)}\n{record_next_run(evidence)}"
        return replace(death, message=f"{message} In {usual.model} training {usual.reason}.", fix=choices(fix, proof))
    death = _with_suspects(replace(death, message=message), evidence)
    return replace(death, fix=choices(death.fix, proof or more_host_memory(evidence), restart_by_itself(evidence)))


def _stall(evidence: Evidence) -> Finding:
    message = f"The log ends in a stall. {_STALL} {free_memory_tool(evidence)}, while it stalls, tells which."
    return _with_suspects(Finding(Code.STALLED, Severity.WARNING, message, ""), evidence)


def _with_suspects(finding: Finding, evidence: Evidence) -> Finding:
    finding = with_likely_causes(finding, evidence)
    return replace(finding, fix=f"{finding.fix} {record_next_run(evidence)}")
