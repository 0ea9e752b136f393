"""`python -m tests.support.simcard MIB ARG...` runs `python ARG...` with a simulated card of that many mebibytes.

`MIB,MIB` gives two cards.
"""

import os
import sys

from . import with_card

sizes = [int(mebibytes) << 20 for mebibytes in sys.argv[1].split(",")]
os.execve(sys.executable, [sys.executable, *sys.argv[2:]], with_card(os.environ, sizes))
