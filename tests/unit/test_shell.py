"""Printed commands, as cmd.exe and PowerShell need them."""

import pytest

from paddle_memsafe.masking import masked
from paddle_memsafe.shell import Shell, shell_among
from tests.support.shell_words import WORDS


@pytest.mark.parametrize("word", WORDS)
def test_a_word_is_quoted_for_each_shell(word):
    assert (Shell.CMD.line([word]), Shell.POWERSHELL.line([word])) == (WORDS[word][0], WORDS[word][-1])


def test_words_that_powershell_would_lose_go_in_the_old_way():
    words = ["x", 'a="b c"', "", "d e\\"]
    assert Shell.CMD.line(words) == r'x "a=""b c""" "" "d e\\"'
    assert Shell.POWERSHELL.line(words).endswith(r''''Legacy'; x '"a=""b c"""' '""' '"d e\\"' }''')


def test_variables_and_sequences():
    lines = [shell.line(["x"], ["CARDS=0,1"]) for shell in (Shell.POSIX, Shell.CMD, Shell.POWERSHELL)]
    assert lines == ["CARDS=0,1 x", 'set "CARDS=0,1" && x', '$env:CARDS="0,1"; x']
    assert "&&" not in Shell.POWERSHELL.one_after_another("a", "b")


def test_a_file_is_renamed_with_the_shells_own_command():
    assert Shell.CMD.add_suffix("my xml/a.xml", ".bad") == r'ren "my xml\a.xml" a.xml.bad'
    assert Shell.POWERSHELL.add_suffix("a[1].xml", ".bad").startswith('Rename-Item -LiteralPath "a[1].xml"')


def test_an_error_of_xml_is_no_secret():
    assert masked("unclosed token: line 1") == "unclosed token: line 1"


def test_the_nearest_shell_decides():
    assert shell_among(["paddle-memsafe.exe", "PowerShell.EXE", "cmd.exe"]) is Shell.POWERSHELL
    assert shell_among(["pycharm64.exe"]) is Shell.CMD


@pytest.mark.parametrize("shell", Shell)
@pytest.mark.parametrize("secret", ["one two", "one$'two", 'one"two', "one%and%two"])
def test_a_secret_is_masked_in_any_quoting(shell, secret):
    line = masked(shell.line(["x", "--token", secret, "-o", f"wandb.api_key={secret}", "epoch=3"]))
    assert "one" not in line and "two" not in line and "epoch=3" in line
