"""Simulators in torch, beside evosax with gymnax: the same policy, start weights, strategy and settings."""

from __future__ import annotations

import os
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

import es
from experiments.simulators import SIMULATORS
from experiments.speed.measure import Case, Contender, Setting

_SIGMA, _RATE = 0.1, 0.05
# Each is (whether the loop stops once all episodes have ended, time steps unrolled, whether members are the last axis).
_FORMS = {
    "`scan`": (False, 1, False),
    "`scan`, members last": (False, 1, True),
    "`scan`, unrolled": (False, 4, False),
    "`scan`, unrolled, members last": (False, 4, True),
    "`while_loop`": (True, 1, False),
    "`while_loop`, members last": (True, 1, True),
    "`while_loop`, unrolled": (True, 4, False),
}


def simulator(
    setting: Setting,
    environment: str,
    members: int,
    hidden: tuple[int, ...] = (16,),
    generations: int = 40,
    skipped: int = 0,
    compile: bool = True,
    forms: tuple[str, ...] = tuple(_FORMS),
) -> Case:
    """A turn is a run's `generations` after the `skipped` ones, of which each contender takes its own."""
    if setting.device == "cpu":  # XLA starts threads whatever it is told.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    reset, step, horizon, observations, outputs = SIMULATORS[environment]
    torch.manual_seed(0)
    linears = [nn.Linear(*sizes) for sizes in pairwise([observations, *hidden, outputs])]
    start = [(layer.weight.detach().numpy().T.copy(), layer.bias.detach().numpy().copy()) for layer in linears]
    policy = nn.Sequential(*[part for layer in linears for part in (layer, nn.Tanh())][:-1]).to(setting.device)
    strategy = es.OpenES(policy, population=members, sigma=_SIGMA, lr=_RATE, maximize=True)
    trainer = es.Trainer(strategy, es.Rollout(reset, step, horizon=horizon), compile=compile)
    trainer.prepare()
    for _ in range(skipped):
        trainer.step()
    saved = trainer.state_dict()

    def run() -> list[float]:
        trainer.load_state_dict(saved)
        return [trainer.step().loss for _ in range(generations)]

    trainer.step()
    yield Contender("Seedwise", run, generations)
    for name in forms:
        rival = _evosax(setting, environment, members, start, skipped, generations, *_FORMS[name])
        rival()
        yield Contender(f"evosax with gymnax ({name})", rival, generations)


def _evosax(
    setting: Setting,
    environment: str,
    members: int,
    start: Any,
    skipped: int,
    generations: int,
    stops: bool,
    unrolled: int,
    members_last: bool,
) -> Any:
    """A whole generation is one jitted call. `step_env` leaves out gymnax's automatic reset, which is not needed."""
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_PLATFORMS": setting.device}
    if setting.device == "cpu":  # By default XLA keeps to narrow vectors, and runs a loop's body as many small kernels.
        width = "max_isa=AVX2" if torch.backends.cpu.get_cpu_capability() == "AVX2" else "prefer_vector_width=512"
        whole_loops = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=100000000"
        os.environ["XLA_FLAGS"] = f"--xla_cpu_{width} {whole_loops}"
    import gymnax
    import jax
    import jax.numpy as jnp
    import optax
    from evosax.algorithms import Open_ES

    env, constants = gymnax.make(environment)
    horizon, start = SIMULATORS[environment].horizon, jax.tree.map(jnp.asarray, start)
    search = Open_ES(members, start, optimizer=optax.adam(_RATE), std_schedule=optax.constant_schedule(_SIGMA))
    settings = search.default_params

    def actions(weights: Any, x: Any) -> Any:
        x = x.T if members_last else x
        for level, (weight, bias) in enumerate(weights):
            x = jnp.tanh(x) if level else x
            x = bias + (sum(map(jnp.multiply, weight, x)) if members_last else jnp.einsum("mi,mio->mo", x, weight))
        x = x.T if members_last else x
        return x if environment == "Pendulum-v1" else x.argmax(1)

    def returns(key: Any, weights: Any) -> Any:
        if members_last:
            weights = jax.tree.map(lambda part: jnp.moveaxis(part, 0, -1), weights)
        step = jax.vmap(partial(env.step_env, key, params=constants))

        def advance(_: int, carry: Any) -> Any:
            time, observation, state, running, total = carry
            observation, state, reward, done = step(state, actions(weights, observation))[:4]
            return time + 1, observation, state, running & ~done, total + jnp.where(running, reward, 0)

        def several(carry: Any) -> Any:
            return jax.lax.fori_loop(0, unrolled, advance, carry, unroll=True)

        first = jax.tree.map(lambda part: jnp.repeat(jnp.asarray(part)[None], members, 0), env.reset(key, constants))
        carry = 0, *first, jnp.ones(members, bool), jnp.zeros(members)
        if stops:
            return jax.lax.while_loop(lambda carry: (carry[0] < horizon) & carry[3].any(), several, carry)[4]
        return jax.lax.fori_loop(0, horizon, advance, carry, unroll=unrolled)[4]

    @jax.jit
    def generation(key: Any, state: Any) -> Any:
        key, asking, playing, telling = jax.random.split(key, 4)
        population, state = search.ask(asking, state, settings)
        found = returns(playing, population)
        return key, search.tell(telling, population, -found, state, settings)[0], found.mean()

    def run(key: Any, state: Any, count: int) -> Any:
        means = []
        for _ in range(count):
            key, state, mean = generation(key, state)
            means.append(mean)
        return key, state, jax.block_until_ready(means)

    key = jax.random.key(0)
    key, state, _ = run(key, search.init(key, start, settings), skipped)
    return lambda: run(key, state, generations)[2]
