"""The baseline on a GPU, with one worker."""

import copy

import pytest
import torch

import backprop_baseline
from backprop_baseline.cli import main
from es.core.batches import to_device
from tests.gpu.flows import errors, layers
from tests.gpu.test_runs import TRAIN, weights
from tests.gpu.traffic import traffic_of
from tests.support import classification, same

# The options, and the most waits and uploads in a step.
FLOWS = {
    "adamw": ({"clip": 0.1}, 2, 0),
    "sgd": ({"optimizer": "sgd", "weight_decay": 0.1}, 2, 0),
    "muon": ({"optimizer": "muon"}, 2, 0),
    "learned": ({"optimizer": "learned", "steps": 10}, 6, 2),
    "microbatches": ({"microbatches": 4, "recompute": True}, 5, 0),  # Their losses are read after the last pass.
    "bfloat16": ({"optimizer": "sgd", "precision": "bfloat16"}, 2, 0),
    "offload": ({"offload": True}, 2 + 3 * 14, 14),  # Each tensor and its gradient come down, and it goes up.
}


@pytest.mark.parametrize("name", FLOWS)
def test_a_step_gives_what_the_cpu_gives_with_few_waits(name, device, tmp_path):
    options, waits, uploads = FLOWS[name]
    twin = layers(3)
    model, batch = copy.deepcopy(twin).to(device), to_device(classification(), device)
    trainer, host = (backprop_baseline.Trainer(each, errors, **options) for each in (model, twin))
    for _ in range(3):
        assert trainer.step(batch).loss == pytest.approx(host.step(classification()).loss, rel=0.01)
    host.save(tmp_path)
    trainer.load(tmp_path)
    traffic_of(trainer.step, batch).check(waits, uploads)
    host.step(classification())
    torch.testing.assert_close(model.cpu().state_dict(), twin.state_dict(), rtol=0, atol=1e-4)


def test_the_command_resumes_to_the_same_bits(device, rows):
    for words in ("--steps=4 --out=whole", "--steps=2 --out=cut", "--steps=4 --out=cut --resume"):
        assert main(f"{TRAIN} --device=cuda {words}".split()) == 0
    assert same(weights("cut"), weights("whole"))
