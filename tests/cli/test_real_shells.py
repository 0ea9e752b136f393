"""Pastes commands into PowerShell and into Wine's cmd.exe, where those are installed."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from paddle_memsafe.shell import Shell
from tests.support.shell_words import LOST_WORDS, WORDS


@pytest.mark.parametrize("words", [list(WORDS), [*WORDS, *LOST_WORDS]])
@pytest.mark.parametrize("shell", [Shell.CMD, Shell.POWERSHELL])
def test_the_real_shell_passes_every_word_on(shell, words):
    code = "import json, os, sys; print(json.dumps([os.getenv('CARDS'), *sys.argv[1:]]))"
    if shell is Shell.POWERSHELL and shutil.which("pwsh"):
        line = shell.line([sys.executable, "-c", code, *words], ["CARDS=0,1"])
        command = ["pwsh", "-NoProfile", "-Command", line]
    elif shell is Shell.CMD and "WINEPATH" in os.environ:
        line = shell.line(["python", "-c", code, *words], ["CARDS=0,1"])
        # Wine would quote the line again, so its own Python hands it to cmd.exe.
        command = ["wine", "python", "-c", "import os, sys; os.system(sys.argv[1])", line]
    else:
        pytest.skip(f"{shell} is not here")
    run = subprocess.run(command, input=b"", capture_output=True, timeout=60)
    assert json.loads(run.stdout) == ["0,1", *words]
