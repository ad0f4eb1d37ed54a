"""The baseline on one GPU, which two workers share. One job runs all cases, and each has a test of its own."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import backprop_baseline
from tests.processes import PROGRAMS, Mpi
from tests.support import classification, mlp, need_run_folders

pytestmark = pytest.mark.gpu

MLP = "mlp:width=96,depth=2"
EXACT = {
    "ddp": (MLP, {"microbatches": 2, "clip": 0.2}),
    "zero1": (MLP, {"parallel": "zero1", "offload": True}),
    "zero2": (MLP, {"parallel": "zero2", "clip": 0.2}),
    "zero3": (MLP, {"parallel": "zero3", "recompute": True, "offload": True}),
    "tensor": ("transformer:depth=1", {"parallel": "tensor", "clip": 0.2}),
    "expert": ("moe:depth=1", {"parallel": "expert", "clip": 0.2}),
}
RESUMED = {"offloaded zero3": (MLP, {"parallel": "zero3", "offload": True})}
CONVERGING = {
    "bfloat16": (MLP, {"precision": "bfloat16"}),
    "local": (MLP, {"local_steps": 4}),
    "PowerSGD": (MLP, {"powersgd": 2}),
}
REFUSED = {"pipeline": (MLP, {"parallel": "pipeline"}), "hybrid": ("cnn", {"parallel": "hybrid"})}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    need_run_folders()
    mpirun = Path(sys.executable).with_name("mpirun")
    if not mpirun.exists():
        pytest.skip("there is no mpirun beside this Python")
    checks = {"refusal": REFUSED, "against_one_process": EXACT, "resumes": RESUMED, "converges": CONVERGING}
    cases = {name: [check, *case] for check, named in checks.items() for name, case in named.items()}
    mpi = Mpi(mpirun, {})
    folder = tmp_path_factory.mktemp("gpu")
    return mpi.python(2, PROGRAMS / "baseline.py", folder, json.dumps(cases), "cuda:0", cold=True)


def result(job, name):
    lines = [json.loads(line) for line in job.stdout.splitlines() if line.startswith("{")]
    found = [line[name] for line in lines if name in line]
    assert found, f"the job ended before this case:\n{job.stderr[-3000:]}"
    assert found[0] is not None, "it was not refused"
    assert "error" not in found[0], found[0]["error"]
    return found[0]


def test_workers_that_share_a_gpu_are_told_once_that_they_use_gloo(job):
    assert (job.returncode, job.stderr.count("so they use gloo")) == (0, 1), job.stderr[-3000:]


@pytest.mark.parametrize("name", EXACT)
def test_a_scheme_on_a_shared_gpu_matches_one_process(job, name):
    found = result(job, name)
    assert max(*found["gaps"], found["loss_gap"]) < 1e-4
    assert found["moved"] > 0.01


@pytest.mark.parametrize("name", RESUMED)
def test_adams_moments_on_the_host_are_restored(job, name):
    assert result(job, name)["gap"] < 1e-6


@pytest.mark.parametrize("name", CONVERGING)
def test_an_inexact_scheme_on_a_shared_gpu_converges(job, name):
    first, last = result(job, name)["losses"]
    assert last < 0.5 * first


@pytest.mark.parametrize("name", REFUSED)
def test_a_scheme_that_gloo_cannot_run_is_refused_on_every_rank(job, name):
    assert [f"{name} needs NCCL" in line for line in result(job, name)] == [True, True]


def test_cross_entropy_under_autocast_is_computed_in_float32():
    seen = {}

    def loss(model, batch):
        seen["logits"] = model(batch[0])
        seen["losses"] = F.cross_entropy(seen["logits"], batch[1], reduction="none")
        return seen["losses"]

    x, y = (tensor.cuda() for tensor in classification())
    backprop_baseline.Trainer(mlp().cuda(), loss, precision="bfloat16").step((x, y))
    assert seen["logits"].dtype == torch.bfloat16
    torch.testing.assert_close(seen["losses"], F.cross_entropy(seen["logits"].float(), y, reduction="none"))
