"""Choosing a device, and what is asked of torch for it. None of this needs one."""

from unittest import mock

import pytest
import torch
from torch import nn

import es
from es.distributed.worker import pick_device, share_of_threads
from es.evaluation.compile import compiler as program
from es.evaluation.precision import exact_cudnn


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


def test_a_module_on_mps_is_refused():
    class OnMps(nn.Parameter):
        device = torch.device("mps")

    with pytest.raises(es.InputError, match="mps"):
        es.OpenES(nn.ParameterList([OnMps(torch.ones(2))]))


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
