"""What follows from a dry run's measurements."""

import pytest

from paddle_memsafe.diagnose.commands import RunCommand
from paddle_memsafe.diagnose.measurements import (
    Curve,
    EvalCase,
    Measurements,
    Offloaded,
    OffloadedStep,
    OversizeCover,
    Point,
    Stage,
)
from paddle_memsafe.integrations.shared.dry_run.offloading import search_offloaded
from paddle_memsafe.report.dry_runs import dry_run_page
from paddle_memsafe.settings import Settings
from paddle_memsafe.terms import DeviceKind
from paddle_memsafe.trainers.ppocr.costs import SERVER_DETECTOR

VARIABLE = "MALLOC_MMAP_THRESHOLD_=1048576"


def page(batch_size, is_budget_free_ram=True, heap_can_fragment=True):
    """Of a model that holds 200 bytes and takes 100 a sample, under a budget of 1,000."""
    found = Measurements("PaddleDetection", DeviceKind.CPU, batch_size, ["TrainReader.batch_size"], 1000, held=200)
    found.train = Curve([Point(1, 300), Point(2, 400)])
    found.is_budget_free_ram, found.heap_can_fragment = is_budget_free_ram, heap_can_fragment
    return dry_run_page(found, RunCommand(["train.py"]))


@pytest.mark.parametrize(
    ("batch_size", "answer", "fixes"),
    [
        (4, "It fits", []),
        (5, "It may not fit", [f"{VARIABLE} paddle-memsafe run train.py"]),
        (9, "It does not fit", [f"{VARIABLE} paddle-memsafe run train.py -o TrainReader.batch_size=8"]),
    ],
)
def test_holes_in_the_heap_are_allowed_for(batch_size, answer, fixes):
    found = page(batch_size)
    assert (
        found.verdict
        == f"{answer}. The largest batch that fits is 8 with {VARIABLE} in the environment, and 4 without."
    )
    assert [finding.fix for finding in found.findings] == fixes


@pytest.mark.parametrize("case", [{"is_budget_free_ram": False}, {"heap_can_fragment": False}])
def test_no_variable_is_asked_for_where_holes_do_not_count(case):
    assert page(8, **case).verdict == "It fits. The largest batch that fits is 8."
    assert page(9, **case).findings[0].fix.startswith("paddle-memsafe run")


def crowded(batch_size, bounds_assignment=True):
    """With recompute, the same model takes 40 bytes a sample."""
    found = Measurements("PaddleDetection", DeviceKind.GPU, batch_size, ["TrainReader.batch_size"], 1000, held=200)
    found.train, found.recomputed = Curve([Point(1, 300), Point(2, 400)]), Curve([Point(1, 240), Point(2, 280)])
    found.crowded_sample, found.most_boxes, found.bounds_assignment = "shelf.jpg", 3000, bounds_assignment
    return dry_run_page(found, RunCommand(["train.py"])).findings[0]


@pytest.mark.parametrize(
    ("batch_size", "fix"), [(20, "--set recompute=true train.py"), (21, "train.py -o TrainReader.batch_size=8")]
)
def test_recompute_is_the_fix_if_it_keeps_the_batch(batch_size, fix):
    finding = crowded(batch_size)
    assert (finding.fix, finding.sample) == (f"paddle-memsafe run {fix}", "shelf.jpg")
    assert "3,000 boxes" in finding.message
    assert "is 8, and 20 with recompute" in finding.message


def test_an_assignment_that_is_not_bounded_is_bounded_first():
    assert crowded(9, bounds_assignment=False).fix == "paddle-memsafe dry-run --set targets=bounded train.py"


@pytest.mark.parametrize(("samples", "largest"), [(1000, 4), (8, 8)])
def test_no_more_batches_wait_than_an_epoch_has(samples, largest):
    found = Measurements("PaddleDetection", DeviceKind.CPU, 1, [], 1000, usual_sample_bytes=20, samples=samples)
    found.train = Curve([Point(1, 300), Point(2, 400)])
    assert found.largest_batch_size == largest


def evaluated(budget, block):
    """The server detector on 1,000 pixels takes 5,500,000 bytes whole, and 150,000 in bands."""
    found = Measurements("PaddleOCR", DeviceKind.CPU, 1, [], budget, settings=Settings.of(block))
    found.train = Curve([Point(1, 300), Point(2, 400)])
    cover = OversizeCover(SERVER_DETECTOR, 1000, can_tile=True)
    found.evaluations = [EvalCase("a.png", 1, "", Curve([Point(1, 5_500_000)]), cover=cover)]
    return dry_run_page(found, RunCommand(["train.py"])).findings[0]


@pytest.mark.parametrize(
    ("budget", "block", "severity", "fix"),
    [
        (150_000, {}, "info", "None is needed."),
        (149_999, {}, "warning", "For the exact result, give it 146 KiB. Otherwise no change is needed."),
        (150_000, {"oversize": "band"}, "info", "None is needed."),
        (149_999, {"oversize": "band"}, "error", "paddle-memsafe run --set oversize=auto train.py"),
        (149_999, {"oversize": "tile"}, "info", "None is needed."),
        (150_000, {"enable": False}, "error", "paddle-memsafe run --set enable=true --set oversize=auto train.py"),
    ],
)
def test_an_evaluation_that_does_not_fit_whole(budget, block, severity, fix):
    finding = evaluated(budget, block)
    assert (finding.severity, finding.fix) == (severity, fix)


def test_one_point_before_a_failure_gives_no_verdict_on_the_batch():
    found = Measurements("PaddleOCR", DeviceKind.CPU, 8, [], 1000, train=Curve([Point(1, 300)]), shape=[3, 8, 8])
    found.stage, found.activity, found.failure = Stage.TRAINING, "training on a batch of 2", "KeyError: 'x'"
    shown = dry_run_page(found, RunCommand(["train.py"]))
    assert shown.verdict == "The dry run could not finish. Not measured: the rest of the training steps; evaluation."
    assert [finding.code for finding in shown.findings] == ["unsupported"]
    assert ("Training", "300 B (measured), for a batch of 1 at 3x8x8") in shown.facts


def test_a_transform_that_repeats_the_batch_size_gets_the_new_one():
    found = Measurements("PaddleOCR", DeviceKind.CPU, 14, ["Train.loader.batch_size_per_card"], 1000)
    found.train = Curve([Point(1, 300), Point(2, 400)])
    found.transforms_with_batch_size = {"ops": [{"DecodeImage": None}, {"PGProcessTrain": {"batch_size": 14, "a": 1}}]}
    finding = dry_run_page(found, RunCommand(["train.py"])).findings[0]
    assert finding.details["options"][1] == "ops=[{DecodeImage: null}, {PGProcessTrain: {batch_size: 8, a: 1}}]"


def on_a_card(batch_size, ran_out_at=None, **more):
    found = Measurements("PaddleOCR", DeviceKind.GPU, batch_size, [], 1000, **more)
    found.train = Curve([Point(1, 300), Point(2, 400), Point(6, 800)], ran_out_at)
    return dry_run_page(found, RunCommand(["train.py"]))


def test_a_card_promises_no_batch_that_was_not_tried():
    assert on_a_card(2, ran_out_at=7).verdict == "It fits. The largest batch that fits is 6."
    assert on_a_card(7, ran_out_at=7).findings[0].message.startswith("Memory ran out on the worst batch of 7.")
    assert on_a_card(2, fragments=150).verdict == "It fits. The largest batch that fits is 6."
    assert "is 8. That is a rough figure" in on_a_card(2).verdict
    assert "is at least 6." in on_a_card(2, stage=Stage.TRAINING, failure="KeyError").verdict
    assert "largest batch" not in on_a_card(7, stage=Stage.TRAINING, failure="KeyError").verdict


def offloaded_page(offloaded, recompute_seconds=1.0):
    """Of a batch of 12, where 8 fit with nothing moved and 20 with recompute."""
    found = Measurements("PaddleOCR", DeviceKind.GPU, 12, ["size"], 1000, held=200, offloaded=offloaded)
    found.train = Curve([Point(1, 300), Point(8, 1000)])
    if recompute_seconds:
        found.recomputed = Curve([Point(1, 240), Point(12, 680)], seconds={12: recompute_seconds})
    return dry_run_page(found, RunCommand(["train.py"]))


@pytest.mark.parametrize(("seconds", "word"), [(1.0, "quicker"), (3.0, "slower")])
def test_a_batch_that_fits_by_offloading_is_compared_with_recompute(seconds, word):
    result = offloaded_page(Offloaded(24, step=OffloadedStep(400, 0.5, 2.0)), seconds)
    assert result.verdict == (
        "It fits by offloading, with the same weights. The largest batch that fits with nothing moved is 8. "
        "With offloading it is at least 24."
    )
    (finding,) = result.findings
    assert finding.severity == "info" and f"recompute, which was {word}" in finding.message
    assert ("recompute=true" in finding.fix) == (word == "quicker")


def test_a_batch_too_large_even_for_offloading_is_lowered_to_one_that_trained():
    result = offloaded_page(Offloaded(10, ran_out_at=11), recompute_seconds=None)
    assert result.verdict.startswith("It does not fit") and result.verdict.endswith("With offloading it is 10.")
    assert result.findings[0].fix.endswith("-o size=10")


@pytest.mark.parametrize(
    ("unmoved", "limit", "tried", "largest", "is_lower_bound"),
    [
        (8, 99, [12, 24], 24, True),
        (8, 10, [12, 10, 11], 10, False),
        (30, 99, [], 30, True),
        (0, 0, [12, 6, 3, 1], 0, False),
    ],
)
def test_the_search_for_an_offloaded_batch_is_short(unmoved, limit, tried, largest, is_lower_bound):
    result, sizes = Offloaded(unmoved), []
    search_offloaded(result, lambda size: sizes.append(size) or size <= limit, wanted=12, most=24)
    assert (sizes, result.largest, result.is_lower_bound) == (tried, largest, is_lower_bound)
