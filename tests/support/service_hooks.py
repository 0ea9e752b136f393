"""gunicorn's config for `service.py`. It gives each worker local models, and an imitated container."""

import functools
import os
import resource
from pathlib import Path

from paddle_memsafe.probes import cgroup
from paddle_memsafe.sizes import GIB
from tests.support.service import anonymous_memory


def post_fork(server, worker):
    from tests.support import deployed

    resource.setrlimit(resource.RLIMIT_DATA, (9 * GIB, 9 * GIB))
    Path("started", str(os.getpid())).touch()
    imitate_a_container(Path.cwd())
    options = deployed.paddleocr_3_options()
    import paddleocr

    paddleocr.PaddleOCR = functools.partial(paddleocr.PaddleOCR, **options)


def post_worker_init(worker):
    Path("ready", str(os.getpid())).touch()


def imitate_a_container(folder):
    """As with the kernel's own file, the usage is worked out each time that it is read."""
    stock_read, master = cgroup._read, os.getppid()

    def read(path):
        if path != folder / "cgroup/memory.current":
            return stock_read(path)
        return str(anonymous_memory([master, *os.listdir(folder / "started")]))

    cgroup._read = read
    cgroup.Cgroup.__init__.__defaults__ = (folder / "cgroup", folder / "proc")
