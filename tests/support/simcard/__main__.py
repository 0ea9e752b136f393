"""`python -m tests.support.simcard MIB ARG...` runs `python ARG...` with a simulated card of that many mebibytes."""

import os
import sys

from . import with_card

os.execve(sys.executable, [sys.executable, *sys.argv[2:]], with_card(os.environ, int(sys.argv[1]) << 20))
