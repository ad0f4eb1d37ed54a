"""The task's policy, with the critic and the exploration that PPO adds to it. The run's model is the policy alone."""

from __future__ import annotations

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backprop_baseline.settings import PpoSettings
from es.core.errors import InputError
from es.core.observations import ObservationNorm
from es.rl.policies import ActionScale, ConvPolicy, Policy


class ActorCritic(nn.Module):
    """An action is the policy's output plus noise. Of Discrete actions the highest output wins, so Gumbel noise draws
    one from their softmax. Gaussian noise suits all others, since what reads the outputs counts as the environment.
    """

    def __init__(self, policy: nn.Module, observations: Tensor, is_discrete: bool, options: PpoSettings) -> None:
        super().__init__()
        self.policy, self.actor, self.norm = policy.eval(), policy, None  # Dropout would spoil the ratios.
        if not isinstance(observations, Tensor) or any(p.dtype != torch.float32 for p in policy.parameters()):
            raise InputError("PPO needs observations that are one tensor, and a policy whose weights are float32")
        if not isinstance(outputs := policy(self.inputs(observations)), Tensor):
            raise InputError("PPO trains no recurrent policy: use mlp, or a cnn with --observation-norm off")
        self.action_shape = outputs.shape[1:]
        self.critic: nn.Module
        if isinstance(policy, ConvPolicy):  # It shares the policy's features.
            self.critic = nn.Linear(policy.out.in_features, 1)
        elif type(policy) is Policy and policy.hidden:
            self.actor = copy.deepcopy(policy, {id(parameter): parameter for parameter in policy.parameters()})
            self.norm, self.actor.norm = policy.norm, None  # It runs once for a rollout, and not for each minibatch.
            self.critic = critic = copy.deepcopy(self.actor).requires_grad_()
            critic.out, critic.scale = nn.Linear(policy.out.in_features, 1), None
        else:
            self.critic = Policy(observations[0].numel(), 1, recurrent=False, normalise=True, width=64, depth=2)
        initialise(self.critic, options.orthogonal, last_gain=1.0)
        log_std = torch.full_like(outputs[0].flatten(), options.log_std)
        if isinstance(scale := getattr(policy, "scale", None), ActionScale):
            log_std += scale.units.where(scale.units > 0, 1).log()
        self.log_std = None if is_discrete else nn.Parameter(log_std)
        self.returns = ObservationNorm(1)  # Rewards are divided by the deviation of their discounted sums.
        for part in self.to(observations.device).modules():
            part.training = isinstance(part, ObservationNorm)

    def inputs(self, observations: Tensor) -> Tensor:
        """What the actor and the critic take. Indices stay as they are, and so do the CNN's pictures."""
        inputs = observations if self.norm is None else self.norm(observations.flatten(1))
        return inputs if isinstance(self.actor, ConvPolicy) or inputs.dtype == torch.int64 else inputs.float()

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The policy's outputs [rows, outputs], and the values [rows]."""
        if isinstance(self.actor, ConvPolicy):
            features = self.actor.body(inputs.contiguous(memory_format=torch.channels_last))
            outputs = self.actor.out(features)
            return outputs if self.actor.scale is None else self.actor.scale(outputs), self.critic(features).squeeze(1)
        return self.actor(inputs).reshape(len(inputs), -1), self.critic(inputs).squeeze(1)

    def noise(self, *counts: int) -> Tensor:
        noise = torch.empty(*counts, self.action_shape.numel(), device=self.returns.mean.device)
        noise = -noise.exponential_().log() if self.log_std is None else noise.normal_() * self.log_std.exp()
        return noise.view(*counts, *self.action_shape)

    def judge(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The actions' log-probabilities [rows], and the mean entropy. Constant terms are left out."""
        if self.log_std is None:
            logs = outputs.log_softmax(1)
            return logs.gather(1, actions.argmax(1, keepdim=True)).squeeze(1), (logs.exp() * logs).sum() / -len(logs)
        entropy, squares = self.log_std.sum(), F.mse_loss(outputs, actions, reduction="none")
        return squares @ (-2 * self.log_std).exp() * -0.5 - entropy, entropy


def initialise(network: nn.Module, orthogonal: bool, last_gain: float) -> None:
    """Draw new weights: torch's usual ones, or orthogonal ones with zero biases (Saxe et al. 2014)."""
    layers = [part for part in network.modules() if isinstance(part, nn.Linear | nn.Conv2d)]
    for layer in layers:
        layer.reset_parameters()
        if orthogonal:
            nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
        if orthogonal and layer.bias is not None:
            nn.init.zeros_(layer.bias)
