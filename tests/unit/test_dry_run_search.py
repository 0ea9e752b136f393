"""Which batches a dry run tries on a card, and which card the launcher gives it."""

import pytest

from paddle_memsafe.cli.launcher import card_variables, split_launch
from paddle_memsafe.diagnose.measurements import Curve
from paddle_memsafe.errors import MemSafeError
from paddle_memsafe.integrations.shared.dry_run.trials import search


@pytest.mark.parametrize("wanted", [1, 4, 500])
@pytest.mark.parametrize("fixed", [0, 300, 985])
@pytest.mark.parametrize("fails_from", [1, 2, 3, 30, 66, 1000])
def test_the_search_ends_on_the_largest_batch_that_trained(wanted, fixed, fails_from):
    """The tensors take 10 bytes a sample, of a budget of 1,000. Fragments stop every batch from `fails_from`."""
    curve, tried = Curve(), []

    def peak_of(size):
        tried.append(size)
        return fixed + 10 * size if size < fails_from else None

    search(curve, peak_of, lambda curve: curve.largest_within(1000), wanted, most=512)
    largest = min(fails_from - 1, (1000 - fixed) // 10)
    assert curve.largest_within(1000) == largest
    assert {size for size in (largest, wanted) if 0 < size <= largest} <= set(tried)
    assert len(set(tried)) == len(tried) <= 15


@pytest.mark.parametrize(
    ("words", "environment", "card"),
    [
        ("--gpus 2,3", {}, "2"),
        ("--log_dir=logs --devices=3,1", {}, "3"),
        ("--gpus 2,3", {"PADDLE_DEVICES": "1"}, "1"),
        ("--log_dir logs", {}, None),
    ],
)
def test_the_launchers_first_card(words, environment, card):
    script = ["train.py", "--gpus", "7"]
    assert split_launch([*words.split(), *script], environment) == (card, script)


@pytest.mark.parametrize(
    ("environment", "plug_ins", "variable", "place"),
    [
        ({}, [], "FLAGS_selected_gpus", "2"),
        ({"CUDA_VISIBLE_DEVICES": "3,2"}, [], "FLAGS_selected_gpus", "1"),
        ({"CUDA_VISIBLE_DEVICES": "", "NPU_VISIBLE_DEVICES": "2,3"}, ["npu"], "FLAGS_selected_npus", "0"),
    ],
)
def test_the_card_is_counted_among_the_visible_ones(environment, plug_ins, variable, place):
    assert card_variables("2", environment, plug_ins)[variable] == place


def test_a_card_that_the_launcher_would_refuse():
    with pytest.raises(MemSafeError, match="'0', which is not in CUDA_VISIBLE_DEVICES=2,3"):
        card_variables("0", {"CUDA_VISIBLE_DEVICES": "2,3"}, [])
