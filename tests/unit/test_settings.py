import pytest
import yaml

from paddle_memsafe import MemSafeError
from paddle_memsafe.settings import Budget, Settings, parse_assignments
from paddle_memsafe.sizes import GIB, MIB, format_bytes, parse_bytes


def test_later_layers_win():
    settings = Settings.of({"paste": "cap", "monitor": False}, None, parse_assignments(["paste=chunk"]))
    assert (settings.paste, settings.monitor, settings.oversize) == ("chunk", False, "auto")


def test_a_bare_off_in_yaml_is_the_word():
    assert Settings.of(yaml.safe_load("paste: off")).paste == "off"
    assert Settings.of(yaml.safe_load("memsafe: false")["memsafe"]).enable is False


@pytest.mark.parametrize("value", ["a.b, c.d", "[a.b,c.d]", ["a.b", "c.d"], "['a.b', 'c.d']"])
def test_no_grad_takes_a_list_however_written(value):
    assert Settings.of({"no_grad": value}).no_grad == ("a.b", "c.d")


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"past": "rle"}, "'past'.*did you mean 'paste'"),
        ({"paste": "chunks"}, "memsafe.paste.*did you mean 'chunk'"),
        ({"paste": True}, "rle, chunk, cap, off"),
        ({"enable": "flase"}, "did you mean 'false'"),
        ({"budget": 12}, "needs a unit"),
        ({"budget": 0.8}, "as in 80% or 0.8GiB"),
        ({"budget": "120%"}, "share"),
        ({"budget": "0GiB"}, "fits nothing"),
        ({"budget": "lots"}, "not a size"),
        ({"no_grad": ["forward"]}, "dotted name"),
        ({"log_dir": [1]}, "not a path"),
        ("rle", "must be a block"),
    ],
)
def test_mistakes_are_named_in_one_line(block, message):
    with pytest.raises(MemSafeError, match=message) as caught:
        Settings.of(block)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(("text", "expected"), [("12GiB", 12 * GIB), ("50%", 8 * GIB), ("auto", 9 * GIB)])
def test_budget(text, expected):
    assert Budget.parse(text).resolve(total=16 * GIB, free=10 * GIB) == expected


def test_sizes():
    assert parse_bytes("1.5 gb") == parse_bytes("1536m") == parse_bytes(str(1536 * MIB)) == 1536 * MIB
    assert [format_bytes(n) for n in (5, 3.158 * GIB, 512 * MIB)] == ["5 B", "3.16 GiB", "512 MiB"]
