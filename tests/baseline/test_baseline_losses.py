"""However a loss uses the model, each scheme takes one process's step or refuses. One job runs all cases."""

import json
import sys
from pathlib import Path

import pytest

from tests.processes import PROGRAMS, Mpi

WHOLE = ["ddp", "accumulated", "powersgd", "local", "zero1"]
SPLIT = ["zero2", "zero3", "tensor", "hybrid", "expert"]
ALL = [*WHOLE, *SPLIT, "pipeline"]
FORKS = ["like_blocks", "unlike_depths", "outside_blocks", "within_a_block", "unused_result"]
UNSHARED = [  # Every worker takes the whole batch.
    *(f"{scheme} contrastive" for scheme in ("ddp", "powersgd", "local", "zero2", "hybrid", "expert")),
    *(f"{scheme} {case}" for scheme in ("ddp", "zero3") for case in ("time_first", "batch_norm", "running_mean")),
    *(f"ddp {loss}" for loss in ("summed", "padded_with_a_penalty", "sized")),
    *(f"{scheme} {fork}" for scheme in ("zero2", "zero3") for fork in FORKS),
]
EXACT = [
    *(f"{scheme} {loss}" for scheme in WHOLE + SPLIT for loss in ("method", "submodules")),
    *(f"{scheme} padded" for scheme in ALL if scheme != "powersgd"),  # whose second step would be compressed
    *(f"{scheme} {loss}" for scheme in ("ddp", "accumulated", "zero1") for loss in ("penalty", "routed")),
    "ddp inner_layer",
    "zero1 one_tensor",
    *(f"{scheme} short_batch" for scheme in ("ddp", "accumulated", "zero3")),
    "tensor contrastive",
    *UNSHARED,
]
REFUSED = {
    **{f"{scheme} penalty": "the loss uses a parameter" for scheme in SPLIT},
    "zero3 inner_layer": "the loss uses a parameter",
    "tensor inner_layer": "the loss uses query_key_value",
    "zero3 layer_drop": "different parameters for the same rows",
    "pipeline method": "uses model.forward",
    "pipeline submodules": "uses model.head",
    "pipeline denoising": "draws random numbers before it calls the model",
    "pipeline summed": "no mean over examples",
    "accumulated summed": "no mean over examples",
    "pipeline time_first": "another gradient than their halves",
    "accumulated time_first": "another gradient than their halves",
}
OTHERS = ["ddp unused_decay", "zero3 full_disk", *(f"{scheme} bad_gradient" for scheme in ALL)]
OTHERS += ["zero3 self_play", "zero1 unused_decay"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    mpi = Mpi(Path(sys.executable).with_name("mpirun"), {})
    cases = json.dumps([*EXACT, *REFUSED, *OTHERS])
    return mpi.python(2, PROGRAMS / "baseline_losses.py", tmp_path_factory.mktemp("losses"), cases)


def test_every_scheme_takes_one_process_step_or_says_why_not(job):
    """One test, so that parallel test runners start the job once."""
    lines = [json.loads(line) for line in job.stdout.splitlines() if line.startswith("{")]
    results = {case: result for line in lines for case, result in line.items()}
    assert list(results) == [*EXACT, *REFUSED, *OTHERS], job.stderr[-3000:]

    wrong = [case for case in EXACT if results[case] != pytest.approx(0, abs=1e-5)]
    wrong += [case for case, message in REFUSED.items() if message not in str(results[case])]
    for case in (f"{scheme} bad_gradient" for scheme in ALL):
        told = ["in step 4" in message and "is nan" in message for message in results[case]["messages"]]
        if (told, results[case]["kept"], results[case]["goes on"]) != ([True, True], True, True):
            wrong.append(case)
    assert {case: results[case] for case in wrong} == {}

    assert results["ddp unused_decay"] == results["zero1 unused_decay"] == 0
    assert "es.unperturbed copies the whole model" in results["zero3 self_play"]
    assert job.stderr.count("every worker takes the whole batch") == len([*UNSHARED, "zero3 layer_drop"])
    assert ["File too large" in message for message in results["zero3 full_disk"]] == [True, True]
    assert job.returncode != 0
    assert (job.stderr.count("Traceback"), job.stderr.count("KeyError: 'only on rank 1'")) == (1, 1), job.stderr
