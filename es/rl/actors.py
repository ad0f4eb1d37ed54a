"""One call a time step, for all the members and episodes of a chunk.

A slot is one episode of one member: slot `member * episodes + episode`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import nn

from es.core.errors import InputError
from es.core.members import from_members, per_member
from es.rl.environments import Environments
from es.rl.policies import ActionScale, Policy

_HELD_ELEMENTS = 2**20  # observations held back before they are counted


class TorchActor:
    """Calls any policy: `policy(observations)`, or `policy(observations, state)` if it returned a state too."""

    def __init__(self, policy: nn.Module, envs: Environments, members: int, episodes: int) -> None:
        self._policy, self._envs, self._shape = policy, envs, (members, episodes)
        like = next((p for p in policy.parameters() if p.is_floating_point()), torch.empty(0))
        self._dtype, self._device = like.dtype, like.device
        self._state: tuple[Any, ...] = ()

    def act(self, running: list[int], observations: np.ndarray) -> np.ndarray:
        """Outputs [len(running), outputs] for the slots that are still running."""
        (members, episodes), envs = self._shape, self._envs
        slots = np.full((members * episodes, *observations.shape[1:]), np.nan)  # an ObservationNorm skips NaN
        slots[running] = observations
        x = torch.as_tensor(slots.reshape(members, episodes, *slots.shape[1:]), dtype=self._dtype, device=self._device)
        result = self._policy(from_members(x), *self._state)
        if isinstance(result, tuple) and len(result) == 2:
            result, self._state = result[0], result[1:]
        if not isinstance(result, torch.Tensor) or result.numel() != episodes * envs.outputs:
            given = f"shape {list(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
            what = "a score for each action" if envs.discrete else "the action"
            raise InputError(f"the policy must return {what}, of shape [{episodes}, {envs.outputs}], not {given}")
        return per_member(result).to("cpu", torch.float64).numpy().reshape(len(slots), -1)[running]

    def finish(self) -> None:
        """Nothing is held back."""


class LeanActor:
    """`Policy.forward` in NumPy, on each slot's own weights. A call through vmap would cost more than most steps."""

    def __init__(self, policy: Policy, episodes: int) -> None:
        def slots(tensor: torch.Tensor) -> np.ndarray:
            return per_member(tensor).to("cpu", torch.float32).numpy().repeat(episodes, axis=0)

        self._norm, self._seen = policy.norm, list[np.ndarray]()
        if policy.norm is not None:
            self._mean, self._gain = policy.norm.mean.cpu().numpy(), policy.norm.gain().cpu().numpy()
        self._scale = [part.cpu().numpy() for part in policy.scale.buffers()] if hasattr(policy, "scale") else None
        self._depth = len(policy.hidden)
        # By name, [running slots, ...], with vectors as columns. The recurrent state is among them.
        self._arrays = {
            name: slots(p).reshape(-1, len(p), p.numel() // len(p)) for name, p in policy.named_parameters()
        }
        self._running = list(range(len(self._arrays["out.weight"])))

    def act(self, running: list[int], observations: np.ndarray) -> np.ndarray:
        if len(running) < len(self._running):
            kept = np.searchsorted(self._running, running)
            self._arrays, self._running = {name: array[kept] for name, array in self._arrays.items()}, running
        arrays, x = self._arrays, observations.reshape(len(running), -1)
        if self._norm is not None:
            if self._norm.training:
                self._seen.append(x)
            if len(self._seen) * x.size > _HELD_ELEMENTS:
                self.finish()
            x = (x - self._mean) * self._gain
        x = x.astype(np.float32)[:, :, None]
        for level in range(self._depth):
            x = self._through(f"hidden.{level}", x)
            if level == 0 and "feedback.weight" in arrays:
                x = arrays["state"] = np.tanh(
                    x + arrays["feedback.weight"] @ arrays["state"] if "state" in arrays else x
                )
            else:
                x = np.tanh(x)
        outputs = self._through("out", x)[:, :, 0]
        if self._scale is None:
            return outputs
        centres, units = self._scale
        return centres + units * outputs

    def _through(self, layer: str, x: np.ndarray) -> np.ndarray:
        product: np.ndarray = self._arrays[f"{layer}.weight"] @ x
        bias = self._arrays.get(f"{layer}.bias")
        return product if bias is None else product + bias

    def finish(self) -> None:
        """Count the observations so far."""
        if self._norm is not None and self._seen:
            self._norm.observe(torch.from_numpy(np.concatenate(self._seen)))
            self._seen = []


def make_actor(policy: nn.Module, envs: Environments, members: int, episodes: int) -> TorchActor | LeanActor:
    """The lean path is for a built-in policy that is as it was built."""
    plain = (Policy, ActionScale, nn.Linear, nn.ModuleList, type(getattr(policy, "norm", None)))
    untouched = all(type(m) in plain and not (m._forward_hooks or m._forward_pre_hooks) for m in policy.modules())
    return (
        LeanActor(policy, episodes)
        if type(policy) is Policy and untouched
        else TorchActor(policy, envs, members, episodes)
    )
