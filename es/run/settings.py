"""The settings that `es train` adds to the common ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from es.core.errors import AUTO
from es.core.readers import choice, integer, number, switch, text, texts, word_or
from es.core.settings.base import setting
from es.core.settings.common import RunSettings
from es.strategies.methods import MODULE_METHODS

OFF = "off"
SHARING = ("share_update", "min_chunks")  # the settings that are about many workers


@dataclass(frozen=True, kw_only=True)
class StrategySettings(RunSettings):
    """Each field after `method` is a keyword of the strategies that it applies to."""

    method: str = setting("NAME", choice(MODULE_METHODS), ", ".join(MODULE_METHODS), default="openes")
    population: int | None = setting("N", integer(2), "members a generation")
    # Each of these two is a number, or AUTO until it has been measured.
    lr: Any = setting("R", word_or([AUTO], number(zero=True)), "the learning rate, before the schedule, or auto")
    sigma: Any = setting("S", word_or([AUTO], number()), "the size of a perturbation, or auto")
    per_tensor: bool | None = setting(
        "ON", switch, "on: scale sigma and the rate by each tensor's size; by default with auto"
    )
    noise: str | None = setting("KIND", choice(("lowrank", "dense")), "lowrank or dense")
    rank: int | None = setting("N", integer(1), "the rank of low-rank noise")
    shaping: str | None = setting("NAME", choice(("ranks", "zscore", "raw", "signs")), "ranks, zscore, raw or signs")
    baseline: str | None = setting("NAME", choice(("pairs", "leave-one-out")), "pairs or leave-one-out")
    decay_to: str | None = setting("WHERE", choice(("zero", "start")), "where weight decay pulls: zero or start")
    masters: bool | None = setting(
        "ON", switch, "off: keep no float32 copy of bfloat16 weights, and round their steps at random"
    )
    optimizer: str | None = setting("NAME", choice(("adam", "sgd", "muon")), "adam, sgd or muon")
    probes: int | None = setting("N", integer(1), "for activity: probes for the dearest layer")
    damping: float | None = setting(
        "R", number(zero=True), "for activity: of the whitening of inputs; 0 turns that off"
    )
    estimator: str | None = setting(
        "NAME", choice(("local", "full")), "for activity: local, or full, which runs every probe on to the loss"
    )
    top: int | None = setting("N", integer(1), "for ars: the directions that are used")
    starts: int | None = setting("N", integer(1), "for ars: make N short starts, and go on with the best")
    start_steps: int | None = setting("N", integer(1), "for ars: the steps of each start")
    bits: int | None = setting("N", integer(1), "for cga: bits a weight")
    confidence: float | None = setting("P", number(), "for cga: race each pair until one leads with this confidence")


@dataclass(frozen=True, kw_only=True)
class TrainerSettings(StrategySettings):
    """Each field here is a keyword of `Trainer`."""

    chunk_size: int | None = setting("N", integer(1), "members evaluated at once", fixed=False)
    min_chunks: int | None = setting(
        "N",
        integer(1),
        "the default chunk size makes at least so many; by default the workers at the start",
        fixed=False,
        when_absent=1,
    )
    share_update: bool | None = setting(
        "ON", switch, "on: the workers of a host each compute a part of the update", fixed=False
    )
    compile: bool | None = setting(
        "ON", switch, "on: compile the members' pass; by default for long runs", fixed=False, when_absent=False
    )
    centre: bool | None = setting("ON", switch, "on: centre and scale each example's losses over the population")
    audit: float | None = setting(
        "SHARE", number(zero=True), "of the chunks, to be checked by a second worker", fixed=False
    )


@dataclass(frozen=True, kw_only=True)
class EsSettings(TrainerSettings):
    listen: str | None = setting(
        "HOST:PORT", text, "let volunteers join, by the run folder's invitation; or off", fixed=False, incidental=True
    )
    advertise: str | None = setting(
        "HOST:PORT", text, "the address that volunteers must dial, if it differs", fixed=False, incidental=True
    )
    measured: tuple[str, ...] | None = setting("NAMES", texts, "those that were auto", has_flag=False, incidental=True)


STRATEGY_KEYWORDS = [name for name in StrategySettings.names() if name not in ("method", *RunSettings.names())]
STRATEGY_KEYWORDS += ["lr", "weight_decay"]
TRAINER_KEYWORDS = [name for name in TrainerSettings.names() if name not in StrategySettings.names()]
TRAINER_KEYWORDS += ["precision"]
