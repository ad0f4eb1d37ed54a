"""What the user is told about the parts of a model that learn in a slower way."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from es.activity.layers import Layer
from es.activity.local.plan import Plan
from es.activity.routes import Routes
from es.activity.trace import Trace
from es.core.space.parameters import Space

_NAMED = 4  # parameters in a notice


def of_routes(space: Space, routes: Routes) -> Iterator[str]:
    for why in dict.fromkeys(routes.loose.values()):
        names = _listed(space, sorted(index for index in routes.loose if routes.loose[index] == why))
        yield f"weight noise, which learns more slowly, is used for {names}: {why}"
    if not all(route.batched or route.taped for route in routes.by_step.values()):
        yield "some layers are probed one probe at a time, as vmap cannot run what follows them"


def of_bars(space: Space, trace: Trace, plan: Plan) -> Iterator[str]:
    """The last layer, and one that only it reads, are cheap to probe. So they are no news."""
    steps = trace.steps
    last = max((index for index, step in enumerate(steps) if isinstance(step.call, Layer)), default=0)
    barred: dict[str, list[int]] = {}
    for index, cause in sorted(plan.tops.items()):
        if cause is not None and last not in (index, steps[index].only_reader):
            barred.setdefault(cause, []).extend(part.parameter for part in steps[index].parts)
    for cause, parameters in barred.items():
        names = _listed(space, dict.fromkeys(parameters)) or "a frozen layer"
        yield f"slower probes that run on to the loss are used for {names}, as no hop crosses {cause}"


def _listed(space: Space, parameters: Iterable[int]) -> str:
    names = [space.names[index] for index in parameters]
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
