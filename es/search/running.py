"""From a plan and a way to evaluate points to a result."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path

from es.core.errors import InputError
from es.core.protocols import Transport
from es.search.direct import Direct
from es.search.logbook import Departure, Logbook
from es.search.loop import search
from es.search.modelled import Modelled
from es.search.noisy import Noisy
from es.search.outcome import Evaluator
from es.search.plan import Callback, Plan, Result
from es.search.ranks import Ranks


def run(
    plan: Plan,
    evaluate: Evaluator,
    group: Transport,
    *,
    out: Path | None,
    progress: bool,
    callback: Callback | None = None,
    command: list[str] | None = None,
) -> Result:
    """`command` is the program behind `evaluate`, which a resumed search must share."""

    def lead(evaluate: Evaluator, callback: Callback | None) -> Result:
        kind = Noisy if plan.noisy else Modelled if plan.method == "lq" else Direct
        with nullcontext() if out is None else Logbook(out, plan, evaluate, command) as logbook:
            try:
                return search(kind(plan, evaluate, logbook, callback), progress)
            except Departure:
                assert logbook is not None
                logbook.inherit()
            return search(kind(plan, evaluate, logbook, callback), progress)

    if group.size > 1:
        return Ranks(group, plan, evaluate, callback, in_rounds=out is not None).search(lead)
    if group.has_peers:
        raise InputError("volunteers can only help a plain search of a vector: use mpirun for this one")
    return lead(evaluate, callback)
