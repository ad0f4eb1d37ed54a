"""Gymnasium's CartPole, Acrobot and Pendulum in torch, for `es.Rollout`. Each state is that of Gymnasium's own."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


def _uniform(count: int, *bounds: float) -> Tensor:
    return (2 * torch.rand(count, len(bounds)) - 1) * torch.tensor(bounds)


def _wrapped(angle: Tensor) -> Tensor:
    """From -pi to pi."""
    return angle - 2 * math.pi * (angle / (2 * math.pi)).round()


def cartpole_reset(count: int) -> tuple[Tensor, Tensor]:
    state = _uniform(count, 0.05, 0.05, 0.05, 0.05)
    return state, state


def cartpole_step(state: Tensor, action: Tensor) -> tuple[Tensor, ...]:
    """Barto, Sutton and Anderson 1983. The action has a score for pushing left, and one for pushing right."""
    gravity, mass, pole_mass, half_length, dt = 9.8, 1.1, 0.1, 0.5, 0.02
    x, speed, angle, spin = state.unbind(1)
    force = torch.where(action[:, 1] > action[:, 0], 10.0, -10.0)
    cos, sin = angle.cos(), angle.sin()
    push = (force + pole_mass * half_length * spin**2 * sin) / mass
    spin_rate = (gravity * sin - cos * push) / (half_length * (4 / 3 - pole_mass / mass * cos**2))
    speed_rate = push - pole_mass * half_length / mass * spin_rate * cos
    state = state + dt * torch.stack([speed, speed_rate, spin, spin_rate], 1)
    done = (state[:, 0].abs() > 2.4) | (state[:, 2].abs() > math.radians(12))
    return state, state, torch.ones_like(x), done


def _acrobot_observation(state: Tensor) -> Tensor:
    first, second, first_spin, second_spin = state.unbind(1)
    return torch.stack([first.cos(), first.sin(), second.cos(), second.sin(), first_spin, second_spin], 1)


def acrobot_reset(count: int) -> tuple[Tensor, Tensor]:
    state = _uniform(count, 0.1, 0.1, 0.1, 0.1)
    return state, _acrobot_observation(state)


def _acrobot_rates(state: Tensor, torque: Tensor) -> Tensor:
    """Sutton and Barto's equations, for links of mass, length and inertia 1 whose centres of mass are halfway."""
    first, second, first_spin, second_spin = state.unbind(1)
    cos, sin = second.cos(), second.sin()
    inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
    weight = 4.9 * (first + second).sin()
    load = weight + 14.7 * first.sin() - sin * second_spin * (0.5 * second_spin + first_spin)
    second_rate = (torque + coupling / inertia * load - 0.5 * first_spin**2 * sin - weight) / (
        1.25 - coupling**2 / inertia
    )
    return torch.stack([first_spin, second_spin, -(coupling * second_rate + load) / inertia, second_rate], 1)


def acrobot_step(state: Tensor, action: Tensor) -> tuple[Tensor, ...]:
    """One Runge-Kutta step. The action has a score for each of the torques -1, 0 and 1."""
    dt, torque = 0.2, action.argmax(1) - 1.0
    k1 = _acrobot_rates(state, torque)
    k2 = _acrobot_rates(state + dt / 2 * k1, torque)
    k3 = _acrobot_rates(state + dt / 2 * k2, torque)
    k4 = _acrobot_rates(state + dt * k3, torque)
    first, second, first_spin, second_spin = (state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)).unbind(1)
    spins = first_spin.clamp(-4 * math.pi, 4 * math.pi), second_spin.clamp(-9 * math.pi, 9 * math.pi)
    state = torch.stack([_wrapped(first), _wrapped(second), *spins], 1)
    done = -first.cos() - (first + second).cos() > 1
    return state, _acrobot_observation(state), done.float() - 1, done


def _pendulum_observation(state: Tensor) -> Tensor:
    angle, spin = state.unbind(1)
    return torch.stack([angle.cos(), angle.sin(), spin], 1)


def pendulum_reset(count: int) -> tuple[Tensor, Tensor]:
    state = _uniform(count, math.pi, 1.0)
    return state, _pendulum_observation(state)


def pendulum_step(state: Tensor, action: Tensor) -> tuple[Tensor, ...]:
    """The action is the torque. No episode ends before the horizon."""
    dt, (angle, spin), torque = 0.05, state.unbind(1), action[:, 0].clamp(-2, 2)
    cost = _wrapped(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
    spin = (spin + dt * (15 * angle.sin() + 3 * torque)).clamp(-8, 8)
    state = torch.stack([angle + dt * spin, spin], 1)
    return state, _pendulum_observation(state), -cost, torch.zeros_like(cost, dtype=torch.bool)


class Simulator(NamedTuple):
    reset: Callable[[int], Any]
    step: Callable[[Any, Any], Any]
    horizon: int
    observations: int
    outputs: int


SIMULATORS = {
    "CartPole-v1": Simulator(cartpole_reset, cartpole_step, 500, 4, 2),
    "Acrobot-v1": Simulator(acrobot_reset, acrobot_step, 500, 6, 3),
    "Pendulum-v1": Simulator(pendulum_reset, pendulum_step, 200, 3, 1),
}
