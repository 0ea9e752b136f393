"""A cap on the test process and its children, so that a broken guard fails its test and not the machine."""

import resource

import psutil
import pytest

from paddle_memsafe.sizes import GIB

HEADROOM = 3 * GIB


@pytest.fixture(autouse=True)
def memory_cap():
    """Lower the soft RLIMIT_DATA for one test. Children inherit it, unless they are given a `cap` of their own."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + HEADROOM
    resource.setrlimit(resource.RLIMIT_DATA, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
