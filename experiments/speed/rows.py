"""The rows of the table. This file imports no torch, so that each row's process pays for that itself."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from experiments.speed.runner import LIMIT, PEER, Row

TINY, MLP, WIDE = "MLP 64-32-10", "MLP 784-256-256-10", "MLP 4 x 1024"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ON_A_GPU = ("`scan`", "`scan`, unrolled", "`scan`, unrolled, members last")  # forms of evosax's loop
_OF_THE_ROW = ("goal", "rounds", "timeout", "needs", "unit")


def _row(name: str, feature: str, interface: str, size: str, case: str, **options: Any) -> Row:
    """Options that are not the row's own are the case's arguments."""
    own = {key: options.pop(key) for key in _OF_THE_ROW if key in options}
    if options.get("compile"):
        feature += ", compiled"
    if options.get("beside") in ("evotorch", "evox"):
        own = {"goal": PEER, "needs": (options["beside"],)} | own
    return Row(name, feature, interface, size, f"experiments.speed.{case}", options, **own)


def _network(name: str, model: str, members: int, rows: int, case: str = "networks:generation", **options: Any) -> Row:
    tokens = {"Llama 3 x 64": 64, "Llama 32 x 16": 4, "Llama 1B": 256, "distilgpt2": 32}.get(model)
    size = f"{model}, {members:,} x {f'{rows * tokens:,} tokens' if tokens else rows}"
    feature = f"`{options.get('method', 'OpenES')}`" + (" with SGD" if options.get("optimizer") == "sgd" else "")
    return _row(name, feature, "`Trainer`", size, case, model=model, members=members, rows=rows, **options)


def _fit(name: str, model: str, members: int, rows: int, steps: int, **options: Any) -> Row:
    row = _network(name, model, members, rows, "networks:fit", steps=steps, rounds=3, **options)
    return replace(row, interface="`fit`" + (", a slow loader with 2 workers" if "loader_workers" in options else ""))


def _diagnosed(name: str, model: str, members: int, rows: int, reduction: str, rounds: int) -> Row:
    row = _network(name, model, members, rows, "networks:diagnosed", reduction=reduction, goal=0.98, rounds=rounds)
    return replace(
        row, feature="`diagnose=True`, " + ("a mean loss" if reduction == "mean" else "a loss for each example")
    )


def _two_workers(name: str, model: str, members: int, rows: int, turns: int, **options: Any) -> Row:
    row = _network(name, model, members, rows, "jobs:two_workers", turns=turns, rounds=1, needs=("mpirun",), **options)
    return replace(row, interface="`Trainer`, 2 workers")


def _activity(name: str, depth: int | None, **options: Any) -> Row:
    """On the built-in transformer, or without a depth on the MLP."""
    if depth is None:
        size, options = f"{MLP}, batch 128", options | {"model": MLP, "rows": 128, "optimizer": "adam"}
    else:
        size = f"transformer {depth} x 64, 512 bytes, Muon"
        options |= {"model": f"transformer:depth={depth}", "rows": 8, "optimizer": "muon"}
    feature = f"`ActivityES`, {options.get('estimator', 'local')}"
    return _row(name, feature, "`Trainer`", size, "networks:activity", **options)


def _baseline(name: str, model: str, rows: int, **options: Any) -> Row:
    options |= {"model": model, "rows": rows}
    return _row(name, "Backprop", "the baseline's `Trainer`", f"{model}, batch {rows}", "networks:baseline", **options)


def _train(name: str, steps: int, workers: int, task: str = "digits", package: str = "es", **flags: Any) -> Row:
    feature = "Backprop" if package != "es" else "`ARS` on episodes" if task.startswith("gym:") else "`OpenES`"
    interface = f"`{package.replace('_', '-')} train`" + (f", {workers} workers" if workers > 1 else "")
    counts = " x ".join(str(flags[name]) for name in ("population", "batch_size") if name in flags)
    size = f"{task}, `{flags['model']}`, {'' if 'population' in flags else 'batch '}{counts}"
    options = {"package": package, "task": task, "steps": steps, "workers": workers, "flags": flags, "rounds": 1}
    return _row(name, feature, interface, size, "jobs:command", needs=("mpirun",) if workers > 1 else (), **options)


def _backprop(name: str, steps: int, workers: int, **flags: Any) -> Row:
    return _train(name, steps, workers, package="backprop_baseline", **flags)


def _gaussian(name: str, method: str, dimension: int, members: int, **options: Any) -> Row:
    size = f"{dimension:,} dimensions, {members} members"
    options = {"method": method, "dimension": dimension, "members": members, "goal": PEER} | options
    return _row(name, f"`{method}`", "ask and tell", size, "searches:gaussian", needs=("evotorch",), **options)


def _cmaes(dimension: int, **options: Any) -> Row:
    size = f"{dimension:,} dimensions"
    options |= {"dimension": dimension, "generations": 100, "needs": ("cma",)}
    return _row(f"cmaes-{dimension}", "`CMAES`", "ask and tell", size, "searches:cmaes", **options)


def _minimize(method: str, dimension: int, evaluations: int, **options: Any) -> Row:
    feature = "A surrogate" if method == "lq" else "`CMAES` with restarts"
    size = f"{dimension} dimensions, one of {evaluations:,} evaluations"
    options |= {"method": method, "dimension": dimension, "evaluations": evaluations, "goal": PEER, "needs": ("cma",)}
    return _row(f"minimize-{method}-{dimension}", feature, "`minimize`", size, "searches:minimize", **options)


def _front(objectives: int, dimension: int, evaluations: int) -> Row:
    size = f"{objectives} objectives, {dimension} dimensions, one of {evaluations:,} evaluations"
    options = {"objectives": objectives, "dimension": dimension, "evaluations": evaluations, "rounds": 3, "goal": PEER}
    return _row(f"front-{dimension}", "`MOCMAES`", "`minimize`", size, "searches:front", needs=("pymoo",), **options)


def _genetic(name: str, model: str, members: int, rows: int, whole: bool) -> Row:
    row = _network(name, model, members, rows, "lending:genetic_algorithm", whole=whole, goal=5, needs=("evotorch",))
    return replace(row, feature="EvoTorch's GA" + ", its evaluation alone" * (not whole), interface="`Evaluator`")


def _archive(name: str, emitters: int, each: int, horizon: int, **options: Any) -> Row:
    size = f"a puck in torch, {emitters * each} x {horizon} steps"
    options |= {"emitters": emitters, "each": each, "horizon": horizon, "goal": 5, "needs": ("ribs",), "rounds": 3}
    return _row(name, "pyribs' CMA-MAE", "`Evaluator`", size, "lending:cma_mae", **options)


def _unroll(name: str, problem: str, members: int, **options: Any) -> Row:
    size = f"{problem}, {members:,} x 10 steps"
    return _row(
        name,
        "`OpenES` on an `Unrolled`",
        "`Trainer`",
        size,
        "unrolls:window",
        problem=problem,
        members=members,
        **options,
    )


def _tuning(each: int, **options: Any) -> Row:
    size = f"{3 * each} variables, one of 100 evaluations"
    options |= {"each": each, "evaluations": 100, "goal": PEER, "needs": ("optuna", "cmaes")}
    return _row(f"minimize-mixed-{3 * each}", "Integers and choices", "`minimize`", size, "searches:tuning", **options)


def _episodes(name: str, environment: str, members: int, steps: int, **options: Any) -> Row:
    size = f"{environment}, {members} x {steps} steps"
    options |= {"environment": environment, "members": members, "steps": steps}
    return _row(name, "`ARS` on episodes", "`Trainer`", size, "rollouts:episodes", **options)


def _vector(name: str, form: str, environment: str, members: int, steps: int, **options: Any) -> Row:
    called = {"sync": "`SyncVectorEnv`", "envpool": "EnvPool"}.get(form, "its native vector form")
    size = f"{environment} in {called}, {members:,} x {steps:,} steps"
    options |= {"form": form, "environment": environment, "members": members, "steps": steps, "goal": 0.85}
    return _row(name, "`ARS` on a vector environment", "`Trainer`", size, "rollouts:vector_episodes", **options)


def _atari(members: int) -> Row:
    options = {"game": "ALE/Pong-v5", "members": members, "steps": 700, "goal": 0.85, "rounds": 2, "needs": ("ale_py",)}
    size = f"Pong, `cnn`, {members} x 700 steps"
    return _row(f"atari-{members}", "`OpenES` on Atari", "`Trainer`", size, "rollouts:atari", **options)


def _simulator(name: str, environment: str, members: int, note: str = "", **options: Any) -> Row:
    options = {"goal": PEER, "rounds": 3, "needs": ("evosax", "gymnax"), "compile": True} | options
    options |= {"environment": environment, "members": members}
    size = f"{environment}, {members:,} members{note}"
    return _row(name, "`OpenES` on a `Rollout`", "`Trainer`", size, "simulators:simulator", **options)


def _ppo(name: str, environment: str, size: str) -> Row:
    options = {"environment": environment, "goal": 1.5, "needs": ("stable_baselines3",), "rounds": 5}
    return _row(name, "PPO", "a step of `backprop-baseline train`", f"{environment}, {size}", "ppo:step", **options)


def _writing(name: str, feature: str, case: str, model: str, members: int, tokens: int, **options: Any) -> Row:
    called = "SmolLM2-135M" if model == SMOLLM2 else "Llama 3 x 64" if model == "tiny" else "Llama 16 x 2048"
    size = f"{called}, {members} x {options.get('prompts', 2)} prompts x {tokens} new tokens"
    options |= {"model": model, "members": members, "tokens": tokens}
    return _row(name, feature, "`Trainer`", size, f"rollouts:{case}", **options)


def _completions(name: str, model: str, members: int, tokens: int, **options: Any) -> Row:
    return _writing(name, "`Completions`", "completions", model, members, tokens, **options)


def _first_step(name: str, model: str, tokens: int, **options: Any) -> Row:
    feature = "`Completions`, before the first step"
    return _writing(name, feature, "before_first_step", model, 16, tokens, prompts=4, goal=4, rounds=1, **options)


ROWS = [
    _network("llama", "Llama 3 x 64", 32, 1, goal=0.65, rounds=31),
    _network("llama-compiled", "Llama 3 x 64", 32, 1, compile=True, goal=1.3, rounds=31),
    _network("thin-llama", "Llama 32 x 16", 2, 1, goal=0.3, rounds=31),
    _network("thin-llama-compiled", "Llama 32 x 16", 2, 1, compile=True),
    _network("mlp-1", MLP, 1024, 1),
    _network("mlp-1-compiled", MLP, 1024, 1, compile=True, goal=0.8, rounds=31),
    _network("mlp-16", MLP, 1024, 16),
    _network("mlp-16-compiled", MLP, 1024, 16, compile=True),
    _network("wide-mlp", WIDE, 256, 16, rounds=3),
    _network("cnn", "CNN", 128, 16, rounds=3),
    _network("cnn-compiled", "CNN", 128, 16, compile=True, rounds=3),
    _network("lstm", "LSTM 2 x 256", 128, 4, rounds=3),
    _network("lstm-compiled", "LSTM 2 x 256", 128, 4, compile=True, rounds=3),
    _network("distilgpt2", "distilgpt2", 16, 2, optimizer="sgd", rounds=2),
    _network("distilgpt2-compiled", "distilgpt2", 16, 2, optimizer="sgd", compile=True, rounds=2),
    _network("tiny-mlp-evotorch", TINY, 64, 32, beside="evotorch", rounds=5),
    _network("mlp-evotorch", MLP, 256, 128, beside="evotorch", rounds=2),
    _network("tiny-mlp-evox", TINY, 64, 32, beside="evox", rounds=5),
    _network("mlp-evox", MLP, 256, 128, beside="evox", rounds=3),
    _two_workers("mlp-2", MLP, 1024, 64, turns=9),
    _network("compact-ga", TINY, 128, 256, method="CompactGA", rounds=5),
    _network("compact-ga-large", MLP, 64, 256, method="CompactGA", rounds=3),
    _activity("activity-mlp", None),
    _activity("activity", 4, rounds=5),
    _activity("activity-compiled", 4, compile=True, rounds=5),
    _activity("activity-deep", 12, rounds=3),
    _activity("activity-full", 4, estimator="full", probes=2, rounds=3),
    _activity("activity-full-deep", 12, estimator="full", probes=2, rounds=1),
    _episodes("pendulum", "Pendulum-v1", 64, 200, rounds=5),
    _episodes("cheetah", "HalfCheetah-v5", 64, 100, rounds=3),
    _episodes("cheetah-evotorch", "HalfCheetah-v5", 64, 100, beside="evotorch", rounds=2),
    _vector("vector-native", "vector_entry_point", "CartPole-v1", 64, 500),
    _vector("vector-native-large", "vector_entry_point", "CartPole-v1", 1024, 500),
    _vector("vector-sync", "sync", "Pendulum-v1", 16, 200),
    _vector("vector-sync-large", "sync", "CartPole-v1", 64, 500, rounds=5),
    _vector("vector-envpool", "envpool", "HalfCheetah-v5", 16, 1000, needs=("envpool",), rounds=3),
    _atari(4),
    _atari(16),
    _simulator("sim-cartpole", "CartPole-v1", 1024),
    _simulator("sim-cartpole-solved", "CartPole-v1", 1024, ", solved", skipped=30, generations=20, goal=LIMIT),
    _simulator("sim-acrobot", "Acrobot-v1", 1024, generations=20),
    _simulator("sim-pendulum", "Pendulum-v1", 1024, generations=100),
    _simulator("sim-small", "CartPole-v1", 64),
    _simulator("sim-large", "Pendulum-v1", 1024, ", 2 x 64 units", hidden=(64, 64), generations=3, goal=LIMIT),
    _completions("completions", "tiny", 32, 32, rounds=5),
    _completions("completions-smollm2", SMOLLM2, 16, 16, rounds=1),
    _completions("completions-smollm2-peer", SMOLLM2, 16, 16, beside="peer", goal=PEER, rounds=1),
    _first_step("first-step", "tiny", 32),
    _first_step("first-step-smollm2", SMOLLM2, 128, timeout=900),
    *(_gaussian(f"{method.lower()}-small", method, 100, 32, rounds=5) for method in ("SNES", "PGPE", "SepCMAES")),
    *(_gaussian(method.lower(), method, 100_000, 128, goal=2.5, rounds=7) for method in ("SNES", "PGPE", "SepCMAES")),
    _gaussian("lmmaes-small", "LMMAES", 1000, 32, goal=LIMIT, rounds=5),
    _gaussian("lmmaes", "LMMAES", 100_000, 128, goal=LIMIT, rounds=3),
    _cmaes(10, goal=2, rounds=21),
    _cmaes(100, goal=3, rounds=15),
    _cmaes(1000, goal=PEER, rounds=1),
    _minimize("cma", 10, 2000, rounds=5),
    _minimize("cma", 100, 3000, rounds=3),
    _minimize("lq", 5, 500, rounds=3),
    _minimize("lq", 20, 2000, rounds=1),
    _tuning(1, rounds=3),
    _tuning(8, rounds=1),
    _unroll("unroll", "influence balancing", 64),
    _unroll("unroll-large", "learning-rate schedule", 256),
    _unroll("unroll-compiled", "learning-rate schedule", 256, compile=True),
    _front(2, 5, 2000),
    _front(3, 30, 10_000),
    _genetic("ga-tiny", TINY, 256, 32, whole=True),
    _genetic("ga-tiny-scores", TINY, 256, 32, whole=False),
    _genetic("ga-mlp", MLP, 64, 128, whole=True),
    _genetic("ga-mlp-scores", MLP, 64, 128, whole=False),
    _archive("cma-mae-small", 1, 36, 50),
    _archive("cma-mae-compiled", 1, 36, 50, compile=True),
    _archive("cma-mae-large", 15, 36, 200),
    _diagnosed("diagnose", TINY, 64, 32, "none", 41),
    _diagnosed("diagnose-large", MLP, 256, 32, "none", 15),
    _diagnosed("diagnose-mean", MLP, 256, 32, "mean", 15),
    _fit("fit", TINY, 64, 32, 300),
    _fit("fit-large", MLP, 256, 32, 30),
    _fit("fit-loader", MLP, 256, 32, 30, loader_workers=2),
    _train("train", 200, 1, model="mlp", population=256, batch_size=32),
    _train("train-2", 200, 2, model="mlp", population=256, batch_size=32),
    _train("train-large", 10, 1, model="mlp:width=1024", population=512, batch_size=32),
    _train("train-large-2", 10, 2, model="mlp:width=1024", population=512, batch_size=32),
    _train("train-cheetah-2", 8, 2, "gym:HalfCheetah-v5", model="linear", population=16),
    _baseline("baseline", MLP, 128),
    _baseline("baseline-large", "Llama 3 x 64", 32, rounds=5),
    _ppo("ppo", "CartPole-v1", "MLP 2 x 64, 256 time steps"),
    _ppo("ppo-large", "Humanoid-v5", "MLP 2 x 256, 512 time steps"),
    _backprop("backprop", 1000, 1, model="mlp", batch_size=128),
    _backprop("backprop-2", 1000, 2, model="mlp", batch_size=128),
    _backprop("backprop-large", 30, 1, model="transformer", batch_size=256),
    _backprop("backprop-large-2", 30, 2, model="transformer", batch_size=256),
]


def gpu_rows(tiny: bool = False) -> list[Row]:
    """The most important come first. `tiny` gives sizes at which a CPU can rehearse them."""
    llama, members, rows = ("Llama 3 x 64", 16, 1) if tiny else ("Llama 1B", 128, 4)
    mlp, wide = (TINY, TINY) if tiny else (MLP, "MLP 4 x 4096")
    many, dimension = (64, 100) if tiny else (1024, 100_000)
    bf16: dict[str, Any] = {"dtype": "bfloat16", "rounds": 5}
    language = bf16 | {"optimizer": "sgd", "needs": ("transformers",)}
    memory = _network("memory", llama, members, rows, "jobs:memory", goal=PEER, rounds=1, unit="bytes", timeout=90)
    return [
        _network("llama", llama, members, rows, compile=True, goal=0.9, timeout=220, **language),
        _simulator("simulator", "CartPole-v1", many, generations=20, forms=_ON_A_GPU, timeout=80),
        _completions(
            "writing", "tiny" if tiny else "large", members, 16 if tiny else 128, goal=PEER, rounds=2, timeout=80
        ),
        _network("evotorch", mlp, many, 16, beside="evotorch", rounds=5, timeout=50),
        _network("backprop", llama, members // 2, rows, beside="backprop", goal=PEER, timeout=80, **language),
        _two_workers("two-workers", wide, many, 64, turns=9, dtype="bfloat16", timeout=50),
        replace(memory, feature="`OpenES` with SGD, peak memory", needs=("transformers",)),
        _network("llama-uncompiled", llama, members, rows, timeout=80, **language),
        _simulator("simulator-large", "CartPole-v1", 64 * many, generations=20, forms=_ON_A_GPU, timeout=80),
        _gaussian("snes", "SNES", dimension, 128, batched=True, timeout=40),
        _baseline("baseline", wide, many, precision="bfloat16", timeout=40),
        _network("mlp-compiled", wide, many, 64, compile=True, timeout=90, **bf16),
    ]
