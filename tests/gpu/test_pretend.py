"""The pretend device itself. On a real card the same cases show whether it is true to CUDA."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from es.evaluation import onednn
from tests.gpu.pretend import pretending
from tests.gpu.traffic import counting, traffic_of

# In each case `x` is a matrix on the device, and `host` is its like on the host.
MIXUPS = {
    "a sum": lambda x, host: x + host,
    "a product": lambda x, host: host @ x,
    "a default device": lambda x, host: x * torch.ones(3),
    "a layer": lambda x, host: nn.Linear(3, 2)(x),
    "under vmap": lambda x, host: torch.vmap(lambda row: row + host[0])(x),
    "a device's number with a host's matrix": lambda x, host: host * x.sum(),
    "a write to a host's number": lambda x, host: host.sum().add_(x.sum()),
    "stacked numbers": lambda x, host: torch.stack([x.sum(), host.sum()]),
    "an output": lambda x, host: torch.neg(x, out=host),
    "a device's indices": lambda x, host: host[x[0].long()],
    "a host's indices in a function": lambda x, host: x.index_select(0, host[0].long()),
    "a host's values at indices": lambda x, host: x.__setitem__(x[0].long(), host),
    "a gradient": lambda x, host: torch.autograd.grad(x.requires_grad_().sum(), x)[0] + host,
    "a deep copy": lambda x, host: copy.deepcopy(x) + host,
    "numpy": lambda x, host: x.numpy(),
    "an array": lambda x, host: np.asarray(x),
    "a host's generator": lambda x, host: torch.randn(3, device=x.device, generator=torch.Generator()),
    "a host's generator in place": lambda x, host: x.normal_(generator=torch.Generator()),
    "a device's generator": lambda x, host: torch.randn(3, generator=torch.cuda.default_generators[0]),
    "a kernel of oneDNN": lambda x, host: x.to_mkldnn(),
    "an operator for CPUs": lambda x, host: onednn.linear(x, x),
    "pinning": lambda x, host: x.pin_memory(),
    "a product of integers": lambda x, host: x.long() @ x.long(),
}
READS = {
    "item": lambda x, host: x.sum().item(),
    "a branch": lambda x, host: bool(x.any()),
    "cpu": lambda x, host: x.cpu(),
    "to a host's tensor": lambda x, host: x.to(host),
    "a copy down": lambda x, host: host.copy_(x),
    "tolist": lambda x, host: x.tolist(),
    "a list of numbers": lambda x, host: torch.tensor([x.sum()]),
    "numpy by force": lambda x, host: x.numpy(force=True),
    "equal": lambda x, host: torch.equal(x, x + 1),
    "nonzero": lambda x, host: x.nonzero(),
    "a mask": lambda x, host: x[x > 0],
    "a write through a mask": lambda x, host: x.__setitem__(x > 0, x.sum()),
    "a number as an index": lambda x, host: x[x.argmax() % 3],
    "a checked inverse": lambda x, host: torch.linalg.inv(x),
    "synchronize": lambda x, host: torch.cuda.synchronize(),
}
BLOCKING_UPLOADS = {
    "to": lambda x, host: host.to(x.device),
    "cuda": lambda x, host: host.cuda(),
    "type_as": lambda x, host: host.type_as(x),
    "a copy up": lambda x, host: x.copy_(host),
    "a list": lambda x, host: torch.tensor([1, 2], device="cuda"),
    "a number": lambda x, host: x.new_tensor(2.0),
    "an array": lambda x, host: torch.as_tensor(np.ones(2), device=x.device),
    "a list of indices": lambda x, host: x[[0, 2]],
    "a host's indices": lambda x, host: x[host[0].long()],
}
FREE = {
    "a host's number": lambda x, host: x * host.sum(),
    "staying": lambda x, host: x.to("cuda", torch.float64),
    "a factory": lambda x, host: torch.arange(3, device=x.device) + torch.zeros_like(host, device="cuda"),
    "a filled row": lambda x, host: x.__setitem__(0, 1.0) or x,
    "a filled mask": lambda x, host: x.__setitem__(x > 0, 1.0) or x,
    "torch's own temporaries": lambda x, host: F.scaled_dot_product_attention(x, x, x, is_causal=True),
}


def operands(device):
    return torch.eye(3, device=device), torch.eye(3)


@pytest.mark.parametrize("name", MIXUPS)
def test_a_mixup_fails(name, device, card):
    x, host = operands(device)
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)device|cuda"):
        MIXUPS[name](x, host)
    assert card is None or card.mixups.pop()


@pytest.mark.parametrize("name", READS)
def test_a_read_is_a_wait(name, device):
    traffic = traffic_of(READS[name], *operands(device))
    assert traffic.waits == {f"{__name__}:{READS[name].__code__.co_firstlineno}": 1}
    assert not traffic.uploads


@pytest.mark.parametrize("name", BLOCKING_UPLOADS)
def test_a_blocking_upload_is_a_wait(name, device, card):
    x, host = operands(device)
    with counting() as traffic:
        assert BLOCKING_UPLOADS[name](x, host).device == device
    assert traffic.waits.total() == 1
    assert card is None or traffic.uploads == traffic.waits
    assert host.is_cpu


@pytest.mark.parametrize("name", FREE)
def test_other_work_is_neither(name, device):
    x, host = operands(device)
    with counting() as traffic:
        assert FREE[name](x, host).device == device
    traffic.check(waits=0, uploads=0)


def test_a_limit_fails_and_names_the_line(device):
    with pytest.raises(AssertionError, match=f"over 0 waits.*{__name__}:"):
        traffic_of(Tensor.item, torch.ones(1, device=device)).check(waits=0, uploads=0)


def test_an_upload_that_does_not_block_is_a_copy_and_no_wait(device, card):
    host = torch.ones(3)
    with counting() as traffic:
        x = host.pin_memory().to(device, non_blocking=True)
    assert (traffic.waits.total(), traffic.uploads.total()) == (0, int(card is not None))
    assert x.to(device) is x
    assert (x.zero_().tolist(), host.tolist()) == ([0, 0, 0], [1, 1, 1])


def test_the_device_has_its_own_generator_and_autocast(device):
    before = torch.get_rng_state()
    draws = []
    for seed in (1, 1, 2):
        torch.cuda.manual_seed(seed)
        draws.append(torch.rand(3, device=device).tolist())
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(torch.get_rng_state(), before)
    with torch.autocast("cuda", torch.bfloat16):
        assert [(tensor @ tensor).dtype for tensor in operands(device)] == [torch.bfloat16, torch.float32]


def test_nothing_stays_patched_even_after_an_error():
    def state():
        modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        return dict(vars(torch.cuda)), torch._C.DisableTorchFunction, torch.Generator, modes

    before = state()
    with pytest.raises(RuntimeError, match="same device"), pretending(), counting():
        torch.add(*operands("cuda"))
    assert state() == before
