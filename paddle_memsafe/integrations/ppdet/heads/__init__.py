"""The mask heads, one module each. Every module in this folder exports its `PATCHES`, and is found automatically.

Each wrapper lets stock code choose the instances, but keeps it from its last step, which enlarges every mask to the
original image. `pasting.mask_output` takes that step instead. `checking.head_patch` checks the result, and runs stock
code if anything is wrong with it.
"""

import importlib
import pkgutil

from ....runtime import Patch

__all__ = ["patches"]


def patches() -> list[Patch]:
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return [patch for module in modules for patch in module.PATCHES]
