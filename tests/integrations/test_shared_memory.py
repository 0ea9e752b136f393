"""Loaders on a small /dev/shm, which is mounted in a private namespace."""

import os
import subprocess
import sys

import pytest

from tests.support.process import ENVIRONMENT

SCRIPT = """
import contextlib, hashlib, random, sys
import numpy as np, paddle, paddle_memsafe

class Samples(paddle.io.Dataset):
    def __init__(self, wrap):
        self.wrap = wrap
    def __len__(self):
        return 16
    def __getitem__(self, index):
        side = 1800 if index == 13 else 512  # 12 MiB, or 1 MiB
        image = np.random.rand(side, side).astype("float32")
        return self.wrap(image), self.wrap(image > 0.5), np.array(random.getrandbits(60))

def first(samples):
    return samples[0]

def seed_worker(worker):
    random.seed(worker)

mode, digest = sys.argv[1], hashlib.sha256()
np.random.seed(0)
if mode == "enable":
    paddle_memsafe.enable()
with paddle_memsafe.watch() if mode == "watch" else contextlib.nullcontext():
    for wrap, shared in [(np.asarray, True), (paddle.to_tensor, False)]:  # tensors use /dev/shm in either case
        loader = paddle.io.DataLoader(
            Samples(wrap), num_workers=3, collate_fn=first, use_shared_memory=shared, worker_init_fn=seed_worker
        )
        for batch in list(loader):  # all are held at once
            for tensor in batch:
                digest.update(f"{tensor.dtype}{tensor.shape}".encode() + tensor.numpy().tobytes())
        next(iter(loader))  # an epoch that is left early
print(digest.hexdigest(), np.random.rand())
"""


def with_shm(size, *command, cwd=None):
    mount = f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"'
    words = ["unshare", "-rm", "sh", "-c", mount, "sh", *command]
    return subprocess.run(words, cwd=cwd, env={**os.environ, **ENVIRONMENT}, capture_output=True, text=True, timeout=90)


@pytest.mark.slow
def test_a_small_dev_shm_gives_the_same_batches(tmp_path):
    try:
        with_shm("1m", "true").check_returncode()
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this system allows no private mount")
    (tmp_path / "load.py").write_text(SCRIPT)

    def load(size, mode):
        return with_shm(size, sys.executable, "load.py", mode, cwd=tmp_path)

    stock = load("256m", "stock")
    assert stock.returncode == 0, stock.stderr[-3000:]
    assert "BUS error" in load("8m", "stock").stderr
    for size, mode, lines in [("8m", "watch", 1), ("8m", "enable", 1), ("256m", "enable", 0)]:
        run = load(size, mode)
        assert (run.returncode, run.stdout) == (0, stock.stdout), run.stderr[-3000:]
        assert run.stderr.count("through a pipe") == lines
