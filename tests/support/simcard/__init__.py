"""A simulated card: a Paddle device with its own allocator and a fixed size. docs/contributing.md says what is real."""

import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
BUILDS = HERE.parents[2] / ".venvs" / "simcard"


def can_run():
    return sys.platform == "linux" and "full_version     = '3.3." in _paddle_version()


def with_card(environment, size):
    """The environment in which Paddle finds a card of `size` bytes, or one card for each of a list of sizes."""
    library = _build()

    def in_front(name, folder):
        return os.pathsep.join(filter(None, [str(folder), environment.get(name)]))

    return {
        **environment,
        "SIMCARD_BYTES": ",".join(map(str, size)) if isinstance(size, (list, tuple)) else str(size),
        "CUSTOM_DEVICE_ROOT": str(library / "plugin"),
        "GLOG_minloglevel": "1",
        "FLAGS_use_stride_kernel": "0",  # strided views need a kernel on the device
        "LD_LIBRARY_PATH": in_front("LD_LIBRARY_PATH", library),
        "PYTHONPATH": in_front("PYTHONPATH", HERE / "site"),
    }


def _paddle_folder():
    spec = importlib.util.find_spec("paddle")
    return spec and Path(spec.origin).parent


def _paddle_version():
    return (_paddle_folder() / "version/__init__.py").read_text() if _paddle_folder() else ""


@functools.cache
def _build():
    """The folder of the plug-in, which is compiled once for each source and Paddle release."""
    source = HERE / "card.cc"
    folder = BUILDS / hashlib.sha256(source.read_bytes() + _paddle_version().encode()).hexdigest()[:12]
    if not folder.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=BUILDS))
        (draft / "plugin").mkdir()
        options = ["-std=c++17", "-shared", "-fPIC", "-O1", f"-I{_paddle_folder() / 'include'}"]
        subprocess.run(["g++", *options, source, "-o", draft / "plugin/libsimcard.so"], check=True)
        (draft / "libnvidia-ml.so.1").symlink_to("plugin/libsimcard.so")
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # otherwise another process has just built it
                raise
    return folder
