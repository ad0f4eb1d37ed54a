"""The backprop loop: forward and backward through a scheme, then a step of the optimizer."""

from __future__ import annotations

import importlib
import os
import time
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from backprop_baseline import communication as process_group
from backprop_baseline import modules as anatomy
from backprop_baseline import traffic
from backprop_baseline.gradient import Gradient
from backprop_baseline.messages import gather_json, on_first
from backprop_baseline.optimizers import Stepper
from backprop_baseline.recompute import recompute_blocks
from backprop_baseline.schemes.base import Loss, Scheme
from backprop_baseline.settings import BaselineSettings
from backprop_baseline.sharded import is_sharded, laid_out_like, local
from es.core import checkpoint
from es.core.batches import fingerprint
from es.core.errors import InputError, TrainingError, check_choice, check_number
from es.core.muon import roles_of
from es.core.protocols import Occasion
from es.core.space import unperturbed
from es.distributed.mpi.transport import join
from es.distributed.transport import differing_ranks
from es.distributed.worker import align

_SCHEMES = {
    "ddp": "ddp.DDP",
    "local": "local_sgd.LocalSGD",
    "zero1": "ddp.Zero1",
    "zero2": "fsdp.FSDP",
    "zero3": "fsdp.FSDP",
    "pipeline": "pipeline.Pipeline",
    "tensor": "tensor.TensorParallel",
    "hybrid": "hybrid.Hybrid",
    "expert": "expert.ExpertParallel",
}
_SETTLED = 2  # Steps before the one that is measured. DDP and PowerSGD act otherwise until then.
_PROBED = {4**power for power in range(2, 16)}  # A loss may gain a term later, or show its nature only when trained.


@dataclass(frozen=True)
class Report:
    step: int
    loss: float  # of the global batch, before the step
    bytes_sent: int  # by this worker
    seconds: dict[str, float]  # by phase: "gradient" (its traffic included) and "update"


class Trainer:
    """Trains `model` on `loss(model, batch)`, alone or on every rank of an MPI job.

    All workers make the same calls with the same global batches. A scheme may shard the model in place, so use
    `whole_model()` for anything but training. `options` are the fields of `BaselineSettings`.
    """

    _seed = 0  # what an objective is told

    def __init__(
        self, model: nn.Module, loss: Loss, *, comm: Any = None, maximize: bool = False, **options: Any
    ) -> None:
        for name in options:
            check_choice("option", name, BaselineSettings.__dataclass_fields__)
        self._options = chosen = BaselineSettings(**options)
        trained = [p for p in model.parameters() if p.requires_grad] if isinstance(model, nn.Module) else []
        if not trained or not callable(loss):
            raise InputError("the baseline needs a module with trainable parameters, and a function loss(model, batch)")
        self.size, self.steps = sum(p.numel() for p in trained), 0
        self.lr = 1e-3 if chosen.lr is None and chosen.optimizer != "learned" else chosen.lr
        self._group, self._device = join(comm), trained[0].device
        home, kind = _SCHEMES["local" if chosen.local_steps else chosen.parallel].split(".")
        arguments = model, loss, chosen, self._group, self._device
        self._scheme: Scheme = Scheme(*arguments)
        if self.workers > 1 or chosen.parallel != "ddp":  # One worker runs plain, but refuses what several would.
            scheme = getattr(importlib.import_module(f"backprop_baseline.schemes.{home}"), kind)(*arguments)
            self._scheme = scheme if self.workers > 1 else self._scheme
        if not self._scheme.whole_gradients and unperturbed.copies():
            raise InputError(
                f"es.unperturbed copies the whole model in each step, and {chosen.parallel} splits it: use ddp or zero1"
            )
        shared_gpu = process_group.shares_a_gpu(self._group, self._device)
        if shared_gpu and not self._scheme.runs_on_a_shared_gpu:
            raise InputError(
                f"{chosen.parallel} needs NCCL on GPUs, and NCCL refuses workers that share one: "
                "run one worker a GPU, or use the CPU, ddp or zero3"
            )
        align(self._group, self._scheme.tensors(), options)
        self._skeleton = None if self._scheme.whole_model else anatomy.skeleton(model)
        named = dict(model.named_parameters())
        roles = dict(zip(named, roles_of(model, list(named.values())), strict=True))
        model.zero_grad()
        if self.workers > 1:
            process_group.start(self._group, self._device, shared_gpu)
            self._scheme.spread()
        if chosen.recompute:
            recompute_blocks(model, self._device)
        self._stepper = Stepper(self._scheme.tensors(), chosen, maximize, self._scheme.partitions_state, roles)
        self._gradient = Gradient(self._scheme, self._stepper)
        over_tcp = self._device.type == "cpu" or shared_gpu
        self._meter = traffic.Meter() if self.workers > 1 and over_tcp else None
        self._taken, self._computed = 0, 0
        self._held = dict.fromkeys(("parameters", "gradients", "optimizer", "peak"), 0)

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def workers(self) -> int:
        return self._group.size

    @property
    def data_rank(self) -> int:
        return self._scheme.data_rank if self._scheme.is_shared_out else 0

    def seed_generators(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def prepare(self, batch: Any) -> None:
        """Refuse now a batch that the first step would refuse."""
        self._gradient.plan(batch, is_first=True)
        self._scheme.own_rows(batch)

    def step(self, batch: Any) -> Report:
        """One step on the global `batch`. If its loss or gradient is not finite, it raises and nothing has changed."""
        scheme = self._scheme
        start = time.perf_counter()
        lr = None if self.lr is None else check_number("lr", self.lr, zero=True)
        scheme.occasion = Occasion(self._seed, self.steps, autocast=self._options.precision != "float32")
        unperturbed.refresh_copies()
        measured = self._taken <= _SETTLED
        if measured and self.workers > 1:
            self._check_batch(batch)
        self._gradient.plan(batch, is_first=self.steps == 0)
        if (self._taken == 0 or self.steps in _PROBED) and (scheme.parts > 1 or scheme.probes_a_copy):
            self._gradient.probe(batch, self.whole_model() if scheme.probes_a_copy else None)
        sent = self._meter.total() if self._meter else 0
        counter = traffic.Computed() if measured and self.workers > 1 and not self._meter else None
        with counter or nullcontext():
            loss = self._gradient.compute(batch, self.steps + 1, self._measure if measured else None)
            computed = time.perf_counter()
            if measured:
                self._measure()
            if self._options.clip is not None:
                parameters = self._stepper.parameters
                copies = None if scheme.whole_gradients else lambda name: scheme.copies(parameters[name])
                self._stepper.clip(self._options.clip, copies)
            self._stepper.step(lr, loss)
            self.steps += 1
            self._taken += 1
        if counter is not None:
            self._computed = round(counter.bytes)
        averaged = scheme.after_step(self.steps)
        sent = self._meter.total() - sent if self._meter else self._computed + averaged
        return Report(self.steps, loss, sent, {"gradient": computed - start, "update": time.perf_counter() - computed})

    def _check_batch(self, batch: Any) -> None:
        marks = self._group.gather(fingerprint(batch).to_bytes(4))
        if ranks := differing_ranks([marks[start : start + 4] for start in range(0, len(marks), 4)]):
            raise TrainingError(
                f"the batches differ between workers {ranks}. Every worker must pass the whole batch: seed the "
                "shuffle alike on all, and use no DistributedSampler"
            )

    def _measure(self) -> None:
        live = [p for p in self._scheme.model.parameters() if not p.is_meta]  # FSDP has put gathered ones in place
        everything = [*live, *self._stepper.parameters.values()]
        now = {
            "parameters": _bytes(everything),
            "gradients": _bytes(p.grad for p in everything if p.grad is not None),
            "optimizer": _bytes(tensor for state in self._stepper.state().values() for tensor in state.values()),
        }
        self._held = {name: max(self._held[name], size) for name, size in (now | {"peak": sum(now.values())}).items()}

    def measurements(self) -> dict[str, Any]:
        """The most bytes that any worker holds, how traffic was counted, and a pipeline's timeline. A collective."""
        everyone = gather_json(self._group, {"held": self._held, **self._scheme.measurements()})
        found: dict[str, Any] = {
            "held_bytes": {name: max(worker["held"][name] for worker in everyone) for name in self._held},
            "bytes_counted": "measured" if self._meter or self.workers == 1 else "computed",
        }
        return found | ({"timeline": [worker["timeline"] for worker in everyone]} if "timeline" in everyone[0] else {})

    def whole_model(self) -> nn.Module | None:
        """On rank 0, the model with all its weights: itself, or a copy if it is sharded. A collective."""
        if self._skeleton is None:
            return self._scheme.model if self.rank == 0 else None
        held, whole = self._scheme.to_save(), {}
        everything = dict(self._skeleton.named_parameters()) | dict(self._skeleton.named_buffers())
        wire = process_group.wire_device(self._device)
        marks = self._group.gather(bytes(name in held for name in everything))
        for place, (name, like) in enumerate(everything.items()):
            owner = marks[place :: len(everything)].index(1)
            tensor: Any = held.get(name)
            if tensor is not None and is_sharded(tensor):
                tensor = laid_out_like(local(tensor).to(wire), tensor).full_tensor()
            if owner and self.rank == owner and tensor is not None:
                dist.send(tensor.detach().to(wire).contiguous(), 0)
            elif owner and self.rank == 0:
                dist.recv(tensor := torch.empty(like.shape, dtype=like.dtype, device=wire), owner)
            if self.rank == 0 and tensor is not None:
                whole[name] = tensor.detach()
        return anatomy.filled(self._skeleton, whole, self._device) if self.rank == 0 else None

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Add a checkpoint to `folder`, which all workers must share. A collective."""
        state = self.write_shards(Path(folder))
        on_first(self._group, lambda: checkpoint.write(Path(folder), state))

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Go on from the newest intact checkpoint, with any number of workers."""
        data = self._group.from_first(lambda: checkpoint.read(Path(folder), self._group.notify))
        self.read_shards(checkpoint.decode(data), Path(folder))

    def write_shards(self, folder: Path) -> dict[str, Any]:
        from backprop_baseline import shards

        files = shards.write(self._flat_state(self._scheme.to_save()), folder, self._group)
        found = {"by_count": self._scheme.by_count, "objection": self._scheme.objection}
        return {"steps": self.steps, "lr": self.lr, "files": files} | found

    def read_shards(self, state: dict[str, Any], folder: Path) -> None:
        from backprop_baseline import shards

        if "files" not in state:
            raise InputError(f"the checkpoints in {folder} were not written by the baseline")
        shards.read(self._flat_state(self._scheme.tensors()), state["files"], folder, self._group)
        self._scheme.discard()
        self._scheme.by_count = state.get("by_count", False)
        self._scheme.objection = state.get("objection")
        self.steps, self.lr = state["steps"], state["lr"]

    def _flat_state(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        flat = {f"model.{name}": tensor.detach() for name, tensor in tensors.items()}
        for name, state in self._stepper.state().items():
            like: Any = self._stepper.parameters[name]
            for key, value in state.items():
                if is_sharded(like) and key != "step":
                    value = laid_out_like(value, like)
                flat[f"optimizer.{name}.{key}"] = value
        return flat


def _bytes(tensors: Iterable[Tensor]) -> int:
    """Of the memory behind them, each piece counted once."""
    storages = (local(tensor).untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
