import numpy as np
import pytest
import torch

from tests.gpu.pretend import CUDA, pretending
from tests.support import classification, need_run_folders


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def card(request):
    """The state of the pretend device, or None on a real one."""
    if request.param == "real":
        yield None
        return
    if torch.cuda.is_available():
        pytest.skip("the real device takes its place")
    with pretending() as card:
        yield card
    if card.mixups:  # A fallback to a slower path has hidden it.
        raise card.mixups[0]


@pytest.fixture
def device(card):
    """A CUDA device. A test that takes it runs on the pretend one, and under the marker `gpu` on a real one."""
    return CUDA


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """A task, in the working folder."""
    need_run_folders()
    monkeypatch.chdir(tmp_path)
    x, y = classification(rows=100)
    np.savez("rows.npz", x=x.numpy(), y=y.numpy())
