import resource

import psutil
import pytest

from paddle_memsafe.sizes import GIB


@pytest.fixture
def memory_cap():
    """Lets a test that runs in this process allocate 3 GiB more, and no further."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + 3 * GIB
    resource.setrlimit(resource.RLIMIT_DATA, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
