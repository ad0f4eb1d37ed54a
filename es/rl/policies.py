"""The built-in policies, and the actors, which call a policy once a time step for all the rows of a rollout."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from es.core import migrate
from es.core.errors import InputError, check_choice
from es.core.members import from_members, per_member
from es.core.observations import ObservationNorm
from es.data.models import build_sized, read_choice
from es.rl.environments import Environments

_UNBOUNDED = 1e18  # Environments often write the largest number of their type for no bound.
_ORDINARY = 3  # Bounds that are -b and b, where b is within this factor of 1, suit the default sigmas as they are.
_HELD_ELEMENTS = 2**20  # observations held back before they are counted
_NARROW = 128  # the most weights in a small layer, and the fewest rows that count as many
_LEAST_SIDE = 20  # pixels, of which the two convolutions leave one
_EPSILON = 1e-3  # added to a variance by virtual batch norm
_ACTIVATIONS: dict[str, Any] = {"tanh": (torch.tanh, np.tanh), "relu": (torch.relu, partial(np.maximum, 0))}


class ActionScale(nn.Module):
    """From outputs of about -1 to 1 to the environment's own units, given the bounds [outputs, 2].

    Between two bounds, 0 becomes their middle, and the unit is half of their distance. With one bound or none,
    0 becomes the allowed value that is nearest to it, and the unit is the bound's size.
    """

    def __init__(self, bounds: np.ndarray) -> None:
        super().__init__()
        is_finite = abs(bounds) < _UNBOUNDED
        low, high = np.where(is_finite, bounds, 0).T
        centres = np.where(is_finite.all(1), (low + high) / 2, np.clip(0, *bounds.T))
        units = np.where(is_finite.all(1), (high - low) / 2, np.maximum(abs(low + high), 1))
        is_ordinary = (centres == 0) & (units >= 1 / _ORDINARY) & (units <= _ORDINARY)
        self.centres = nn.Buffer(torch.tensor(centres))
        self.units = nn.Buffer(torch.tensor(np.where(is_ordinary, 1, units)))
        self.is_needed = not is_ordinary.all()

    def forward(self, outputs: torch.Tensor) -> torch.Tensor:
        return (self.centres + self.units * outputs).to(outputs.dtype)


class Policy(nn.Module):
    """Observations [episodes, ...] to outputs [episodes, outputs], through `depth` hidden layers.

    With no hidden layer and no bias it is ARS's linear policy. The last layer starts at zero. If `recurrent`,
    the first hidden layer also reads its own last value, and `forward` takes and returns that state.
    """

    def __init__(self, inputs: int, outputs: int, recurrent: bool, normalise: bool, width: int = 0, depth: int = 0):
        super().__init__()
        self.norm = ObservationNorm(inputs) if normalise else None
        sizes = [inputs, *[width] * depth]
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes))
        self.feedback = nn.Linear(width, width, bias=False) if recurrent else None
        self.out = nn.Linear(sizes[-1], outputs)
        self.scale: ActionScale | None = None
        self.activation = "tanh"
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)

    def forward(self, observations: torch.Tensor, state: torch.Tensor | None = None) -> Any:
        x, activate = observations.flatten(1), _ACTIVATIONS[self.activation][0]
        x = x if self.norm is None else self.norm(x)
        for level, layer in enumerate(self.hidden):
            x = layer(x)
            if level == 0 and self.feedback is not None:
                x = state = activate(x if state is None else x + self.feedback(state))
            else:
                x = activate(x)
        x = self.out(x)
        x = x if self.scale is None else self.scale(x)
        return x if self.feedback is None else (x, state)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if strict or "norm.count" in state_dict:  # Else it may be only the parameters, as a member is.
            state_dict = migrate.with_action_scale(state_dict, self.state_dict())
        return super().load_state_dict(state_dict, strict, assign)


class ConvPolicy(nn.Module):
    """Pictures [episodes, channels, height, width] to outputs, by the network of Salimans et al. 2017.

    With `reference.pictures` it has virtual batch norm: each layer is standardised as those pictures are under the
    member's own weights, and then gets its bias. The statistics are the policy's state, so an episode makes them once.
    """

    norm = None

    def __init__(self, shape: tuple[int, ...], outputs: int, white: float, width: int) -> None:
        super().__init__()
        if len(shape) != 3 or min(shape[1:]) < _LEAST_SIDE:
            raise InputError(f"cnn needs pictures [channels, {_LEAST_SIDE}+, {_LEAST_SIDE}+], and not {list(shape)}")
        features = 2 * width * math.prod((side // 4 - 3) // 2 for side in shape[1:])
        convolutions = nn.Conv2d(shape[0], width, 8, stride=4), nn.Conv2d(width, 2 * width, 4, stride=2)
        self.layers: Any = nn.ModuleList([*convolutions, nn.Linear(features, 16 * width)])
        self.out, self._white = nn.Linear(16 * width, outputs), white
        self.reference = nn.Module().eval()  # In training mode, a buffer would count as running statistics.
        self.scale: ActionScale | None = None
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)

    def forward(self, observations: torch.Tensor, state: list[Any] | None = None) -> Any:
        if state is None and hasattr(self.reference, "pictures"):
            self.body(self.reference.pictures, state := [])
        x = self.out(self.body(observations, state))
        x = x if self.scale is None else self.scale(x)
        return x if state is None else (x, state)

    def body(self, pictures: Any, statistics: list[Any] | None = None) -> torch.Tensor:
        """The last hidden layer. An empty list of `statistics` gets each layer's offset and gain for these pictures."""
        x: torch.Tensor = pictures.to(self.layers[0].weight.dtype) / self._white
        for level, layer in enumerate(self.layers):
            if statistics is not None and level == 1:  # With so few weights, a copy for each member is quicker.
                x = nn.functional.conv2d(x, from_members(per_member(layer.weight)), stride=layer.stride)
            else:
                x = layer(x.flatten(1) if isinstance(layer, nn.Linear) else x)
            if statistics is not None and len(statistics) == level:
                axes = [0, *range(2, x.ndim)]
                mean = x.mean(axes, keepdim=True)
                squares = torch.linalg.vector_norm(x - mean, dim=axes, keepdim=True) ** 2  # `var` takes far longer.
                gain = (squares * mean.numel() / x.numel() + _EPSILON).rsqrt()
                statistics.append(((0 if layer.bias is None else layer.bias.view_as(mean)) - gain * mean, gain))
            x = (x if statistics is None else torch.addcmul(statistics[level][0], statistics[level][1], x)).relu_()
        return x


def build_policy(model: str, envs: Environments, normalise: bool) -> nn.Module:
    """`model` is a name with sizes, as in "mlp:width=64,depth=2"."""
    name = check_choice("policy", model.partition(":")[0], ("linear", "mlp", "recurrent", "cnn"))
    layers = partial(Policy, math.prod(envs.input_shape), len(envs.bounds), name == "recurrent", normalise)
    policy: Any
    if name == "cnn":
        pictures = partial(ConvPolicy, envs.input_shape, len(envs.bounds), 255 if envs.has_bytes else 1)
        policy = build_sized(model, pictures, width=16)
    elif name == "linear":
        policy = build_sized(model, layers, False)
    else:
        model, activation = read_choice(model, "activation", list(_ACTIVATIONS))
        policy = build_sized(model, layers, width=16, depth=1)
        policy.activation = activation
    if (scale := ActionScale(envs.bounds)).is_needed:
        policy.scale = scale.eval()
    return policy


class TorchActor:
    """Calls any policy: `policy(observations)`, or `policy(observations, state)` if it returned a state too."""

    def __init__(self, policy: nn.Module, envs: Environments, members: int, episodes: int) -> None:
        self._policy, self._envs, self._shape = policy, envs, (members, episodes)
        like = next((p for p in policy.parameters() if p.is_floating_point()), torch.empty(0))
        self._dtype, self._device = like.dtype, like.device
        self._state: tuple[Any, ...] = ()

    def act(self, running: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """The outputs [len(running), outputs] of the rows that are still running."""
        (members, episodes), width = self._shape, len(self._envs.bounds)
        rows = inputs
        if len(running) < members * episodes:  # The others are NaN, which an ObservationNorm skips.
            rows = np.full((members * episodes, *inputs.shape[1:]), np.nan, np.result_type(inputs, np.float32))
            rows[running] = inputs
        x = torch.as_tensor(rows.reshape(members, episodes, *rows.shape[1:]), dtype=self._dtype, device=self._device)
        result = self._policy(from_members(x), *self._state)
        if isinstance(result, tuple) and len(result) == 2:
            result, self._state = result[0], result[1:]
        if not isinstance(result, torch.Tensor) or result.numel() != episodes * width:
            given = f"shape {list(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
            what = "a score for each action" if self._envs.has_discrete_actions else "the action"
            raise InputError(f"the policy must return {what}, of shape [{episodes}, {width}], not {given}")
        return per_member(result).to("cpu", torch.float64).numpy().reshape(len(rows), -1)[running]

    def flush(self) -> None:
        """Nothing is held back."""


class NumpyActor:
    """`Policy.forward` on each row's own weights. A call through vmap would cost more than most environments' steps."""

    def __init__(self, policy: Policy, members: int, episodes: int) -> None:
        self._depth, self._norm, self._seen = len(policy.hidden), policy.norm, list[np.ndarray]()
        self._activate = _ACTIVATIONS[policy.activation][1]
        if policy.norm is not None:
            self._mean, self._gain = policy.norm.mean.cpu().numpy(), policy.norm.gain().cpu().numpy()
        self._scale = [] if policy.scale is None else [part.cpu().numpy() for part in policy.scale.buffers()]
        self._running = np.arange(members * episodes)
        named = dict(policy.named_parameters())
        # For many small layers, one loop over the rows is four times as fast as a product for each.
        self._has_rows_last = members * episodes >= _NARROW >= max(p.numel() for p in named.values())
        self._laid_out: Any = np.asfortranarray if self._has_rows_last else np.asarray
        self._arrays = {}  # by name, [running rows, height, width]. Biases and the recurrent "state" are columns.
        weights = torch.cat([per_member(parameter).reshape(members, -1) for parameter in named.values()], 1)
        parts = weights.to("cpu", torch.float32).split([p.numel() for p in named.values()], 1)  # A GPU is read once.
        for (name, parameter), part in zip(named.items(), parts, strict=True):
            self._arrays[name] = self._laid_out(part.numpy().reshape(members, len(parameter), -1).repeat(episodes, 0))

    def act(self, running: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        if len(running) < len(self._running):
            kept, self._running = np.searchsorted(self._running, running), running
            for name, array in self._arrays.items():
                self._arrays[name] = array.T.take(kept, -1).T if self._has_rows_last else array.take(kept, 0)
        x = self._laid_out(inputs.reshape(len(running), -1))
        if self._norm is not None:
            if self._norm.training:
                self._seen.append(x)
            if len(self._seen) * x.size > _HELD_ELEMENTS:
                self.flush()
            x = (x - self._mean) * self._gain
        x = x.astype(np.float32)[:, :, None]
        for level in range(self._depth):
            x = self._linear(f"hidden.{level}", x)
            if level == 0 and "feedback.weight" in self._arrays:
                state = self._arrays.get("state")
                x = self._arrays["state"] = self._activate(x if state is None else x + self._linear("feedback", state))
            else:
                x = self._activate(x)
        outputs = self._linear("out", x)[:, :, 0]
        return self._scale[0] + self._scale[1] * outputs if self._scale else outputs

    def _linear(self, layer: str, x: np.ndarray) -> np.ndarray:
        weight, bias = self._arrays[f"{layer}.weight"], self._arrays.get(f"{layer}.bias")
        product = np.einsum("roi,rik->rok", weight, x) if self._has_rows_last else weight @ x
        return product if bias is None else product + bias

    def flush(self) -> None:
        """Let the norm count the observations so far."""
        if self._norm is not None and self._seen:
            self._norm.observe(torch.from_numpy(np.concatenate(self._seen)))
            self._seen = []


def make_actor(policy: nn.Module, envs: Environments, members: int, episodes: int) -> TorchActor | NumpyActor:
    """For the rows `member * episodes + episode`. Only a built-in policy that is as it was built runs in NumPy."""
    plain = (Policy, ActionScale, ObservationNorm, nn.Linear, nn.ModuleList)
    untouched = all(type(m) in plain and not (m._forward_hooks or m._forward_pre_hooks) for m in policy.modules())
    if type(policy) is Policy and untouched:
        return NumpyActor(policy, members, episodes)
    return TorchActor(policy, envs, members, episodes)
