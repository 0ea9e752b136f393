"""What the toolkit holds while it is switched on: settings, patches and open loops. Nothing here knows a trainer.

One `Runtime` object owns all of it. `current` returns that object, and `paddle_memsafe.disable` drops it.

Importing this package loads no NumPy, since scripts set thread counts in the environment before they import that.
"""

from .core import Runtime, current, drop, is_on, report_unprotected, settings, when_on
from .patching import Patch, UnrecognisedCode

__all__ = [
    "Patch",
    "Runtime",
    "UnrecognisedCode",
    "current",
    "drop",
    "is_on",
    "report_unprotected",
    "settings",
    "when_on",
]
