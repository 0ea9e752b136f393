"""Frees the card's cache again and again, while other threads allocate."""

import threading
import time

import paddle

from paddle_memsafe.probes.allocator import Allocator

allocator, end = Allocator.find(), time.monotonic() + 2


def allocate():
    while time.monotonic() < end:
        paddle.split(paddle.ones([64, 256]), 64)


threads = [threading.Thread(target=allocate) for _ in range(3)]
for thread in threads:
    thread.start()
while time.monotonic() < end:
    allocator.release_cache()
    time.sleep(0)
for thread in threads:
    thread.join()
print("RESULT", allocator.sizes()["gpu"])
