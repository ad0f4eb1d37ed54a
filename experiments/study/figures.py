"""The study's figures. Measurements have marks and solid lines, and what rests on a model is dashed."""

from __future__ import annotations

import math
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import LogLocator, NullFormatter

from experiments.study import locomotion, network
from experiments.study.contenders import DATA_PARALLEL, ES, MODELS, levels
from experiments.study.growth import MODEL, SIZES
from experiments.study.links import RATES
from experiments.study.many import WORKERS
from experiments.study.measured import record, seconds_to

LOCOMOTION = f"{locomotion.TASK.environment} to a return of {locomotion.TASK.target:,}"
_COLOURS = dict(zip([*ES, *DATA_PARALLEL, "1f1b"], [f"C{n}" for n in (3, 1, 0, 2, 9, 4, 6, 5, 8)], strict=True))


def title(model: str) -> str:
    kind = "MLP" if model.startswith("mlp") else "transformer"
    return f"{kind}, {record(model, 'DDP')['parameters'] / 1e3:,.0f}k"


def links(path: Path) -> None:
    figure, axes = plt.subplots(2, 3, figsize=(11, 6.4), sharex=True, layout="constrained")
    for row, sizes in zip(axes, MODELS.values(), strict=True):
        for axis, model in zip(row, sizes, strict=True):
            level = levels(model)[0]
            for name, colour in _COLOURS.items():
                seconds = [seconds_to(level, model, name, 2, rate) for rate in RATES]
                axis.semilogy(seconds, "o-", color=colour, label=name, lw=2.5 if name in ES else 1, markersize=3)
            alone = [seconds_to(level, model, "DDP", 1)] * len(RATES)
            axis.semilogy(alone, color="black", lw=1, label="backprop, one worker")
            missed = [name for name in _COLOURS if math.isinf(seconds_to(level, model, name))]
            note = f"\nnot reached by {', '.join(missed)}" if missed else ""
            axis.set_title(f"{title(model)} parameters, to {level:.0%}{note}", fontsize=10)
            axis.set_xticks(range(len(RATES)), [f"{rate:,}" if rate else "no cap" for rate in RATES])
            axis.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axis.yaxis.set_major_formatter("{x:g}")
            axis.yaxis.set_minor_formatter(NullFormatter())
    figure.supylabel("seconds on two workers, Fashion-MNIST", fontsize=10)
    axes[1, 1].set_xlabel("the link, in Mbit/s")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)


def workers(path: Path) -> None:
    figure, axes = plt.subplots(2, 3, figsize=(11, 6.4), sharex=True, sharey="row", layout="constrained")
    styles = {name: (_COLOURS[name], 2.5 if name in ES else 1) for name in SIZES} | {network.BACKPROP: ("black", 2.5)}
    for row, level in zip(axes, levels(MODEL), strict=True):
        for axis, (words, link) in zip(row, network.LINKS.items(), strict=True):
            for name, (colour, width) in styles.items():
                seconds = [network.best(level, name, count, link).seconds for count in WORKERS]
                shown = "backprop's best" if name == network.BACKPROP else name
                axis.loglog(WORKERS, seconds, "--", color=colour, label=shown, lw=width)
            axis.set_title(f"to {level:.0%}, {words}, {link.latency * 1e6:,.0f} µs", fontsize=10)
            axis.set_xticks(WORKERS, [f"{count:,}" for count in WORKERS])
            axis.set_xticks([], minor=True)
            axis.yaxis.set_major_formatter("{x:g}")
    figure.supylabel("seconds", fontsize=10)
    axes[1, 1].set_xlabel("workers, eight a host")
    figure.suptitle(f"{title(MODEL)} parameters. Steps and one worker's work are measured; the network is a model.")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=100)


def locomotion_workers(results: network.Results, path: Path) -> None:
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.8), sharey=True, layout="constrained")
    for axis, (words, link) in zip(axes, network.LINKS.items(), strict=True):
        for trainer, colour in zip(locomotion.TRAINERS, (_COLOURS["OpenES"], "black"), strict=True):
            seconds = [network.best_locomotion(results, trainer, count, link).seconds for count in WORKERS]
            axis.loglog(WORKERS, seconds, "--", color=colour, label=trainer, lw=2.5)
        axis.set_title(f"{words}, {link.latency * 1e6:,.0f} µs", fontsize=10)
        axis.set_xticks(WORKERS, [f"{count:,}" for count in WORKERS])
        axis.set_xticks([], minor=True)
        axis.yaxis.set_major_formatter("{x:g}")
    figure.supylabel("seconds", fontsize=10)
    axes[1].set_xlabel("workers, eight a host")
    axes[0].legend(frameon=False)
    figure.suptitle(f"{LOCOMOTION}. Updates and one worker's work are measured; the network is a model.")
    figure.savefig(path, dpi=100)
