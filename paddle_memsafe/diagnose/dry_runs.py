"""What follows from a dry run's measurements: does the training fit, and if not, which command would?"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..findings import Finding
from ..guards.policy import Handling, handling_of, mode_in_force
from ..pricing import MANY_BOXES
from ..probes.heap import MAP_LARGE_BLOCKS
from ..scan.checks.handling import fix_for_exact_result
from ..scan.command import option_value
from ..sizes import format_bytes
from ..terms import Code, DeviceKind, Severity
from .commands import RunCommand
from .measurements import EvalCase, GuardedTrial, Measurements, OffloadedStep

__all__ = ["diagnose_dry_run", "handling_in"]


def diagnose_dry_run(found: Measurements, command: RunCommand) -> list[Finding]:
    findings = []
    if found.offloaded and found.offloaded.step:
        findings.append(_offload_finding(found, found.offloaded.step, command))
    elif found.is_training_known and found.batch_size > found.largest_batch_size:
        findings.append(_batch_finding(found, command))
    elif found.is_training_known and found.batch_size > found.largest_batch_size_with_holes:
        findings.append(_heap_finding(found, command))
    case = found.worst_evaluation
    if case and case.peak > found.budget:
        findings.append(_eval_finding(found, case, command))
    if found.failure:
        message = f"The dry run stopped while {found.activity}: {found.failure}."
        fix = f"See whether the training itself fails there too: {command.line()}"
        findings.append(Finding(Code.UNSUPPORTED, Severity.WARNING, message, fix))
    return findings


def _switched_on(found: Measurements, command: RunCommand, key: str, value: str) -> RunCommand:
    """A setting does nothing while the whole toolkit is off, whether `--set` or the config turned it off."""
    enable = {} if found.settings.enable else {"enable": "true"}
    return replace(command, settings={**command.settings, **enable, key: value})


def _with_keys(found: Measurements, command: RunCommand, values: Mapping[str, object]) -> str:
    """The command with these keys of the trainer's config, each by its own flag where that has an effect."""
    options = {}
    for key, value in values.items():
        if key in found.flag_of_key and key not in command.options(found.option_flags):
            command = command.with_flag(found.flag_of_key[key], str(value))
        else:
            options[key] = value
    return (command.with_options(options, found.option_flags) if options else command).line()


def _measure_again(found: Measurements, command: RunCommand) -> str:
    """The `dry-run` command, with the budget that this one was given."""
    budget = {"budget": found.budget_flag} if found.budget_flag else {}
    return replace(command, settings={**command.settings, **budget}).line("dry-run")


def _offload_finding(found: Measurements, step: OffloadedStep, command: RunCommand) -> Finding:
    message = (
        f"The worst batch of {found.batch_size} fits by offloading, which gives the same weights: "
        f"{format_bytes(step.moved)} of activations waited in host memory. "
        f"Copying took {step.copy_seconds:.2f} s of the step's {step.seconds:.2f} s (measured)."
    )
    fix, details = "None is needed.", {}
    seconds = found.recomputed.seconds.get(found.batch_size)
    if seconds is not None and found.largest_recomputed_batch_size >= found.batch_size:
        is_quicker = seconds < step.seconds
        message += f" It also fits with recompute, which was {'quicker' if is_quicker else 'slower'}: {seconds:.2f} s."
        if is_quicker:
            fix = f"None is needed. For the quicker way: {_switched_on(found, command, 'recompute', 'true').line()}"
            details = {"options": ["memsafe.recompute=true"]}
    return Finding(Code.BATCH_TOO_LARGE, Severity.INFO, message, fix, None, found.train_peak, details)


def _batch_finding(found: Measurements, command: RunCommand) -> Finding:
    peak, ran_out_at = found.train_peak, found.train.ran_out_at
    if peak is None or (ran_out_at and ran_out_at <= found.batch_size):
        message = f"Memory ran out on the worst batch of {ran_out_at}."
    else:
        basis = "measured" if found.is_train_peak_measured else "extrapolated"
        message = f"The worst batch of {found.batch_size} takes {format_bytes(peak)} ({basis})"
        if peak <= found.budget:
            message += f", besides {'fragments' if found.fragments else 'the batches that wait in the loader'}"
        message += f", and the budget is {format_bytes(found.budget)}."
    is_crowded = found.most_boxes >= MANY_BOXES
    if is_crowded:
        message += f" This image has {found.most_boxes:,} boxes, and the memory of a step grows with them."
    advice, fix, details = _batch_advice(found, command)
    sample = found.crowded_sample if is_crowded else None
    return Finding(Code.BATCH_TOO_LARGE, Severity.ERROR, f"{message} {advice}", fix, sample, peak, details)


def _batch_advice(found: Measurements, command: RunCommand) -> tuple[str, str, dict[str, Any]]:
    """What would fit, the fix, and its keys for JSON. A fix that keeps the batch, and so the results, comes first."""
    largest, recomputed = found.largest_batch_size, found.largest_recomputed_batch_size
    if found.most_boxes >= MANY_BOXES and not found.bounds_assignment:
        again = _measure_again(found, _switched_on(found, command, "targets", "bounded"))
        return "With targets=bounded, label assignment takes little. Measure again with it.", again, {}
    advice = f"The largest that fits is {largest}" if largest else "Not even one sample fits"
    advice += f", and {recomputed} with recompute, which gives the same weights." if recomputed > largest else "."
    offloaded = found.offloaded.largest if found.offloaded else 0
    if offloaded > largest:
        advice += f" With offloading, a batch of {offloaded} has trained."
        largest = offloaded
    variable = f"{MAP_LARGE_BLOCKS} " if found.is_budget_free_ram and found.heap_can_fragment else ""
    recomputing = _switched_on(found, command, "recompute", "true")
    if recomputed >= found.batch_size:
        return advice, variable + recomputing.line(), {"options": ["memsafe.recompute=true"]}
    if not largest and recomputed:
        largest, command = recomputed, recomputing
    if not largest:
        fix = "Lower the training input size" + (
            ", or use AMP if it is off." if found.device is DeviceKind.GPU else "."
        )
        if found.train.ran_out_at and not (found.recomputes or found.recomputed.ran_out_at):
            fix += f" Or measure it with recompute: {_measure_again(found, recomputing)}"
        return advice, fix, {}
    factor = largest / found.batch_size
    options = {key: str(largest) for key in found.batch_options}
    options.update({key: option_value(_scaled(rate, factor)) for key, rate in found.learning_rates.items()})
    for key, transforms in found.transforms_with_batch_size.items():
        options[key] = option_value([_with_batch_size(transform, largest) for transform in transforms])
    if found.learning_rates:
        advice += f" The learning rate usually goes with the batch size, so the fix multiplies it by {factor:.2g}."
    else:
        advice += f" The fix cannot reach this config's learning rate. Multiply that by {factor:.2g} in the file."
    fix = (variable if largest > found.largest_batch_size_with_holes else "") + _with_keys(found, command, options)
    return advice, fix, {"options": [f"{key}={value}" for key, value in options.items()]}


def _with_batch_size(transform: Mapping[str, Any], size: int) -> dict[str, Any]:
    return {
        name: {**own, "batch_size": size} if "batch_size" in (own or {}) else own for name, own in transform.items()
    }


def _scaled(rate: float | list[float], factor: float) -> object:
    if isinstance(rate, list):
        return [_scaled(one, factor) for one in rate]
    return float(f"{float(rate) * factor:.4g}")


def _heap_finding(found: Measurements, command: RunCommand) -> Finding:
    message = (
        f"The tensors of a batch of {found.batch_size} fit, but holes in the C heap can double the RAM that they take. "
        "This variable prevents the holes, for about 15% more time."
    )
    fix = f"{MAP_LARGE_BLOCKS} {command.line()}"
    return Finding(Code.BATCH_TOO_LARGE, Severity.WARNING, message, fix, None, found.train_peak)


def handling_in(found: Measurements, case: EvalCase) -> Handling:
    """What the run would do with this evaluation, if it does not fit whole."""
    if case.trial:
        return Handling.BANDS if found.settings.is_on("oversize") and not case.trial.refusal else Handling.FAILS
    if case.cover is None or case.pastes_dense_masks:
        return Handling.FAILS
    return handling_of(mode_in_force(found.settings), _bands_fit(found, case), case.cover.can_tile)


def _bytes_in_bands(found: Measurements, case: EvalCase) -> int:
    """The figure that `scan` gives. Running the bands to measure them could take minutes."""
    assert case.cover
    return case.cover.network.peak_in_bands(found.device, case.cover.pixels)


def _bands_fit(found: Measurements, case: EvalCase) -> bool:
    """The guard may spend all of a budget that is given, but only what training leaves of an automatic one."""
    return _bytes_in_bands(found, case) <= found.budget - (found.held if found.is_budget_automatic else 0)


def _eval_finding(found: Measurements, case: EvalCase, command: RunCommand) -> Finding:
    basis = "measured" if case.curve.is_measured(1) else "extrapolated"
    what = "it" if case.batch_size == 1 else f"a batch of {case.batch_size} like it"
    message = (
        f"Evaluating {what} takes {format_bytes(case.peak)} ({basis}) while training's memory is held, "
        f"and the budget is {format_bytes(found.budget)}."
    )
    if case.pastes_dense_masks:
        fix = _switched_on(found, command, "paste", "rle").line()
        return Finding(Code.PASTE_TOO_LARGE, Severity.ERROR, message, fix, case.sample, case.peak)
    if case.trial:
        severity, outcome, fix = _trial_advice(found, case.trial, command)
    elif case.cover:
        severity, outcome, fix = _oversize_advice(found, case, command)
    else:
        severity, outcome, fix = _smaller_eval(found, case, command)
    return Finding(Code.INPUT_TOO_LARGE, severity, f"{message} {outcome}", fix, case.sample, case.peak)


def _oversize_advice(found: Measurements, case: EvalCase, command: RunCommand) -> tuple[Severity, str, str]:
    """The severity, what becomes of the input, and the fix."""
    assert case.cover
    handling, in_bands = handling_in(found, case), _bytes_in_bands(found, case)
    if handling is Handling.AS_ASKED:
        outcome = f"The guard makes it fit as oversize={found.settings.oversize} asks, which is not exact."
        return Severity.INFO, outcome, "None is needed."
    if _bands_fit(found, case):
        outcome = f"Protected, it runs in bands, with the same result, in an estimated {format_bytes(in_bands)}."
    else:
        fallback = "cut into tiles" if case.cover.can_tile else "scaled down"
        outcome = f"Protected, it is {fallback}, which is not exact. Bands would need {format_bytes(in_bands)}."
        if not case.cover.network.known:
            outcome += " This network's bands were not measured, so this is the cautious case."
    if handling is Handling.BANDS:
        return Severity.INFO, outcome, "None is needed."
    if handling is Handling.LAST_RESORT:
        return Severity.WARNING, outcome, fix_for_exact_result(in_bands)
    return Severity.ERROR, outcome, _switched_on(found, command, "oversize", "auto").line()


def _trial_advice(found: Measurements, trial: GuardedTrial, command: RunCommand) -> tuple[Severity, str, str]:
    """The same, for an evaluation that is exact or refused."""
    is_guarded = found.settings.is_on("oversize")
    guarded = command if is_guarded else _switched_on(found, command, "oversize", "auto")
    if not trial.refusal:
        outcome = "Protected, it ran within the budget, by a method that gives the same result."
        return (Severity.INFO, outcome, "None is needed.") if is_guarded else (Severity.ERROR, outcome, guarded.line())
    fix = _with_keys(found, guarded, trial.options) if trial.options else "Lower the evaluation's input size."
    return Severity.ERROR, f"Protected, {trial.refusal}. {trial.remedy}", fix


def _smaller_eval(found: Measurements, case: EvalCase, command: RunCommand) -> tuple[Severity, str, str]:
    """The same, for a model that the oversize guard does not cover."""
    outcome = "No guard covers this model's evaluation."
    fitting = [size for size in range(1, case.batch_size) if case.curve.at(size / case.batch_size) <= found.budget]
    if fitting:
        outcome += f" A batch of {fitting[-1]} fits."
    elif case.batch_size == 1 or len(case.curve.points) > 1:
        return Severity.ERROR, outcome, "Lower the evaluation's input size."
    return Severity.ERROR, outcome, _with_keys(found, command, {case.batch_option: max(fitting, default=1)})
