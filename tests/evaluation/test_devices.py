"""Meta tensors refuse to mix with host tensors or to be read, so they find device mix-ups and host syncs."""

import copy
import json
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import es
from es.cli import main
from es.core.batches import quick_fingerprint
from es.core.noise import signs
from es.data.models import for_arrays, for_text
from es.distributed.worker import pick_device, share_of_threads
from es.evaluation.compile import compiler as program
from es.evaluation.precision import exact_cudnn
from es.evaluation.vmap.batched import batched_losses
from es.strategies.methods import MODULE_METHODS
from tests.support import classification, cross_entropy, mlp, need_run_folders, probe, same

MODELS = {
    "mlp": lambda: (for_arrays("mlp:width=8", (5,), 3), torch.randn(4, 5)),
    "cnn": lambda: (for_arrays("cnn:width=4", (1, 8, 8), 3), torch.randn(4, 1, 8, 8)),
    "patches": lambda: (for_arrays("transformer:width=8,depth=1", (1, 8, 8), 3), torch.randn(4, 1, 8, 8)),
    "bytes": lambda: (for_text("transformer:width=8,depth=1")[0], torch.randint(256, (2, 9))),
    "norm": lambda: (nn.Sequential(nn.ConvTranspose1d(2, 3, 2), nn.BatchNorm1d(3)), torch.randn(4, 2, 5)),
}
NOISES = [{}, {"rank": 2}, {"noise": "dense"}]


class OneDevice(TorchDispatchMode):
    """Stricter than the meta kernels, some of which let a host tensor through."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        devices = {t.device for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.ndim}
        assert len(devices) <= 1, f"{func} mixes {devices}"
        return func(*args, **(kwargs or {}))


class Traffic(OneDevice):
    """Counts copies between the host and the meta device, and makes up what the host reads."""

    def __init__(self):
        super().__init__()
        self.uploads = self.reads = self.elements_read = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default and "device" in kwargs:
            self.uploads += args[0].is_cpu and kwargs["device"].type == "meta"
            if args[0].is_meta and kwargs["device"].type == "cpu":
                self.reads += 1
                self.elements_read += args[0].numel()
                return torch.linspace(0, 1, args[0].numel(), dtype=args[0].dtype).view(args[0].shape)
        return super().__torch_dispatch__(func, types, args, kwargs)


def traffic_of_a_generation(trainer, batch):
    with Traffic():
        trainer.step(batch)
        trainer.step(batch)
    with Traffic() as traffic:
        trainer.step(batch)
    return traffic


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_generation_has_two_uploads_and_one_read(name, noise, dtype):
    """The noise and the update's weights go up, and the losses come down."""
    model, x = MODELS[name]()
    model, x = model.to("meta", dtype), x.to("meta", dtype if x.is_floating_point() else None)
    trainer = es.Trainer(es.OpenES(model, population=8, weight_decay=0.1, **noise), probe, chunk_size=4)
    traffic = traffic_of_a_generation(trainer, x)
    assert (traffic.uploads, traffic.reads) == (2, 1)
    assert trainer.chunk_size == 4


def test_the_device_path_unpacks_the_same_signs(monkeypatch):
    class Elsewhere:
        type = "elsewhere"

    packed = np.random.default_rng(0).integers(256, size=(3, 2, 5), dtype=np.uint8)
    monkeypatch.setattr(signs, "upload", lambda array, device: torch.from_numpy(array))
    on_host = signs.unpack(packed, 37, torch.float32, torch.device("cpu"), 0.1)
    assert torch.equal(signs.unpack(packed, 37, torch.float32, Elsewhere(), 0.1), on_host)


def test_ranks_take_a_hosts_gpus_in_turn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [pick_device("auto", rank).index for rank in range(3)] == [0, 1, 0]
    assert (str(pick_device("cuda:1", 0)), str(pick_device("cpu", 1))) == ("cuda:1", "cpu")
    with pytest.raises(es.InputError, match="sees 2 GPUs"):
        pick_device("cuda:2", 0)


def test_threads_are_shared_out(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert share_of_threads(2) == 3
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert [share_of_threads(workers) for workers in (1, 3, 32)] == [16, 5, 1]
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(2))  # a rank that its launcher has bound
    assert share_of_threads(4) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("noise", NOISES)
def test_gpu_losses_match_the_cpus_without_a_sync_in_a_chunk(name, noise):
    model, x = MODELS[name]()
    model, x = model.double(), x.double() if x.is_floating_point() else x
    on_cpu, on_gpu = (es.OpenES(m, population=8, **noise) for m in (model, copy.deepcopy(model).cuda()))
    expected, x = es.Trainer(on_cpu, probe).evaluate(on_cpu.ask(), x), x.cuda()
    torch.testing.assert_close(es.Trainer(on_gpu, probe).evaluate(on_gpu.ask(), x), expected)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.no_grad():
            batched_losses(on_gpu.ask(), range(8), lambda: probe(on_gpu.space.module, x), torch.mean)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("matmul", ["highest", "high"])
def test_a_gpu_replica_keeps_the_cpus_bits(noise, dtype, matmul):
    model = nn.Linear(300, 200).to(dtype)
    twin, rng = copy.deepcopy(model).cuda(), np.random.default_rng(0)
    strategies = [es.OpenES(m, weight_decay=0.01, **noise) for m in (model, twin)]
    torch.set_float32_matmul_precision(matmul)
    try:
        for losses in rng.normal(size=(10, 256)):
            for strategy in strategies:
                strategy.tell(strategy.ask(), losses)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert same(model, twin.cpu())


@pytest.mark.gpu
def test_the_gpus_generator_is_untouched_and_dropout_is_seeded():
    strategy = es.OpenES(nn.Sequential(mlp(), nn.Dropout()).cuda(), population=8)
    trainer, batch = es.Trainer(strategy, cross_entropy), [part.cuda() for part in classification()]
    before = torch.cuda.get_rng_state()
    assert torch.equal(trainer.evaluate(strategy.ask(), batch), trainer.evaluate(strategy.ask(), batch))
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.gpu
def test_the_command_trains_on_a_gpu(tmp_path):
    need_run_folders()
    assert main(["train", "digits", "--steps", "300", "--out", str(tmp_path)]) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["hardware"]["gpu"]
    assert summary["test"]["accuracy"] > 0.9


@pytest.mark.gpu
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


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_safety_net_passes_the_built_in_models_on_a_gpu(name, precision, caplog):
    model, x = MODELS[name]()
    trainer = es.Trainer(es.OpenES(nn.Sequential(model, nn.Dropout()).cuda()), probe, precision=precision)
    assert trainer.prepare(x.cuda()) > 1, caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("finish", [lambda value: value, torch.Tensor.item])
def test_cross_entropy_is_not_rounded_under_cudas_autocast(finish):
    def loss(model, batch):
        return finish(cross_entropy(model, batch))

    strategy = es.OpenES(mlp().cuda(), population=16)
    batch = [part.cuda() for part in classification(rows=1)]
    losses = es.Trainer(strategy, loss, precision="bfloat16").evaluate(strategy.ask(), batch)
    assert (losses != losses.bfloat16()).all()


@pytest.mark.gpu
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


@pytest.mark.gpu
@pytest.mark.parametrize("method", MODULE_METHODS)
def test_every_strategy_resumes_on_a_gpu_to_the_same_bits(method, tmp_path):
    need_run_folders()
    flags = ["train", "digits", "--model=linear", f"--method={method}", "--lr-schedule=constant", "--progress=none"]
    assert main([*flags, "--steps=6", f"--out={tmp_path / 'whole'}"]) == 0
    assert main([*flags, "--steps=3", f"--out={tmp_path / 'cut'}"]) == 0
    assert main([*flags, "--steps=6", f"--out={tmp_path / 'cut'}", "--resume"]) == 0
    assert (tmp_path / "cut/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


def test_a_module_on_mps_is_refused():
    class OnMps(nn.Parameter):
        device = torch.device("mps")

    with pytest.raises(es.InputError, match="mps"):
        es.OpenES(nn.ParameterList([OnMps(torch.ones(2))]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_workers_tell_batches_apart_where_they_lie(device, dtype):
    x = (torch.randn(300, 7) * 50).clamp(min=0).to(dtype)
    changed = x.clone()
    changed[17, 3] = not x[17, 3]
    others = [x.flip(0), x.roll(64, 0), x.flip(1), x[1:], x[:0], x[0, 0], x.view(7, 300), changed]
    marks = [quick_fingerprint({"x": tensor.to(device), "name": "a"}) for tensor in (x, *others)]
    assert len(set(marks)) == len(marks)
    assert marks[0] == quick_fingerprint({"name": "a", "x": x.T.contiguous().T})
    assert marks[0] != quick_fingerprint({"name": "b", "x": x})


def test_a_batch_is_fingerprinted_with_one_small_read():
    with Traffic() as traffic:
        quick_fingerprint([torch.empty(1000, 1000, device="meta"), torch.empty(1000, device="meta")])
    assert (traffic.reads, traffic.elements_read) == (1, 4)


def test_a_loss_may_set_cudnns_flags():
    cudnn = torch.backends.cudnn
    with exact_cudnn(torch.device("cuda")):
        with cudnn.flags(enabled=False):
            assert not cudnn.enabled
        assert cudnn.deterministic
        assert not cudnn.allow_tf32
    assert cudnn.allow_tf32
    assert not cudnn.deterministic


def test_cuda_graphs_share_a_pool_and_a_failed_capture_restores_the_stream(monkeypatch):
    """With a stand-in for torch.cuda, so it shows only what is asked of torch."""
    cuda = mock.MagicMock()
    cuda.MemPool.side_effect = lambda: mock.Mock()
    monkeypatch.setattr(program, "torch", mock.Mock(cuda=cuda))
    monkeypatch.setattr(program, "_pools", {})
    device = torch.device("cuda", 0)
    for _ in range(2):
        program.CudaGraph(list, device)
    with pytest.raises(RuntimeError, match="not permitted"):
        program.CudaGraph(mock.Mock(side_effect=RuntimeError("not permitted")), device)
    assert cuda.set_stream.call_args_list == [mock.call(cuda.current_stream())] * 3
    program.CudaGraph(list, device)
    first, second, failed, later = (call.kwargs["pool"] for call in cuda.graph.call_args_list)
    assert first is second is failed
    assert later is not failed
