import gc
import os
import sys
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # NumPy and torch read it as they are imported.
os.environ["HF_HUB_OFFLINE"] = "1"  # On some processors, bitsandbytes asks the hub for a kernel as it is imported.

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.processes import Mpi, start_servers

settings.register_profile(
    "quick", max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    start_servers()  # for all the test runners to share


def pytest_collection_finish():
    gc.freeze()  # The imported libraries live to the end, so the collector need not walk them again and again.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def same_start():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def traced_only():
    """Hides the C++ compiler, so that compile=True runs the traced graph and does not wait for Inductor."""
    from torch._inductor import config

    with config.patch({"cpp.cxx": ("no-such-compiler",)}):
        yield


@pytest.fixture(scope="session")
def openmpi():
    return Mpi(Path(sys.executable).with_name("mpirun"), {})


@pytest.fixture(scope="session")
def mpich():
    """`make test` installs MPICH in a folder of its own, since both wheels have a bin/mpirun."""
    home = Path(sys.prefix, "mpich")
    assert home.exists(), "MPICH is missing: run the tests with `make test`"
    return Mpi(home / "bin" / "mpirun", {"MPI4PY_LIBMPI": str(next((home / "lib").glob("libmpi.*12*")))})


@pytest.fixture(params=["openmpi", "mpich"])
def mpi(request):
    return request.getfixturevalue(request.param)
