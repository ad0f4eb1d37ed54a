"""What only a real card can show: its kernels, their rounding, and its autocast."""

import copy
import json

import pytest
import torch
from torch import nn

import es
from es.cli import main
from es.core.batches import to_device
from es.data.models import for_arrays
from tests.gpu.flows import FLOWS
from tests.support import classification, cross_entropy, mlp, need_run_folders

pytestmark = pytest.mark.gpu


def test_the_command_trains_on_a_gpu(tmp_path):
    need_run_folders()
    assert main(["train", "digits", "--steps", "300", "--out", str(tmp_path)]) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["hardware"]["gpu"]
    assert summary["test"]["accuracy"] > 0.9


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("training", [False, True])
def test_a_llama_stays_batched_under_a_gpus_defaults(dtype, training, caplog):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 100}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, attention_dropout=0.1)
    model = transformers.LlamaForCausalLM(config).to("cuda", dtype).train(training)
    tokens = torch.randint(100, (4, 16), device="cuda")
    mask = (torch.arange(16, device="cuda") >= torch.arange(4, device="cuda")[:, None]).long()

    def loss(model, tokens):
        return model(tokens, attention_mask=mask, labels=tokens).loss

    trainer = es.Trainer(es.OpenES(model, population=64, sigma=1e-3), loss, precision="bfloat16")
    losses = [trainer.step(tokens).loss for _ in range(10)]
    assert trainer.chunk_size > 1, caplog.text
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("name", ["adam", "cnn", "patches", "text", "running statistics"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_safety_net_passes_the_built_in_models_on_a_gpu(name, precision, caplog):
    model, loss, batch = FLOWS[name].problem(depth=1)
    trainer = es.Trainer(es.OpenES(nn.Sequential(model, nn.Dropout()).cuda()), loss, precision=precision)
    assert trainer.prepare(to_device(batch, torch.device("cuda"))) > 1, caplog.text


@pytest.mark.parametrize("finish", [lambda value: value, torch.Tensor.item])
def test_cross_entropy_is_not_rounded_under_cudas_autocast(finish):
    def loss(model, batch):
        return finish(cross_entropy(model, batch))

    strategy = es.OpenES(mlp().cuda(), population=16)
    batch = [part.cuda() for part in classification(rows=1)]
    losses = es.Trainer(strategy, loss, precision="bfloat16").evaluate(strategy.ask(), batch)
    assert (losses != losses.bfloat16()).all()


def test_probes_of_a_convolution_repeat_their_bits_and_match_the_cpus():
    start = for_arrays("cnn:width=32", (3, 16, 16), 3)
    x, y = torch.randn(64, 3, 16, 16), torch.randint(3, (64,))

    def change(device):
        model = copy.deepcopy(start).to(device)
        strategy = es.ActivityES(model, optimizer="sgd", lr=1.0, damping=0)
        before = strategy.mean
        trainer = es.Trainer(
            strategy, lambda model, b: nn.functional.cross_entropy(model(b[0]), b[1], reduction="none")
        )
        trainer.step((x.to(device), y.to(device)))
        return (strategy.mean - before).cpu()

    first = change("cuda")
    assert torch.equal(first, change("cuda"))
    assert (first - change("cpu")).norm() < 0.02 * first.norm()
    assert torch.backends.cudnn.allow_tf32  # as it was
