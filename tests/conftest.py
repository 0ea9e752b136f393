import importlib.util
import os
import zlib  # noqa: F401  (Paddle 2.6 crashes if these two load after it)

import pyclipper  # noqa: F401
import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

import paddle_memsafe
from tests.support import simcard
from tests.support.det_project import train_project
from tests.support.process import ENVIRONMENT

collect_ignore = [] if importlib.util.find_spec("torch") else ["torch"]  # those have an environment of their own
os.environ.update({key: ENVIRONMENT[key] for key in ("NO_ALBUMENTATIONS_UPDATE", "OMP_NUM_THREADS", "COLUMNS")})
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("card") and not simcard.can_run():
        pytest.skip("the simulated card needs Paddle 3.3 on Linux")


@pytest.fixture(autouse=True)
def _clean_state():
    yield
    paddle_memsafe.disable()


@pytest.fixture(scope="session")
def project(tmp_path_factory, worker_id):
    """A trained tiny Mask R-CNN, shared by all test workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "project"
    with FileLock(f"{folder}.lock"):
        if not (folder / "trained.pdparams").exists():
            train_project(folder)
    return folder
