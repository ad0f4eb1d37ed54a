"""Which jobs go to which volunteer, and which of those the host secretly does as well."""

from __future__ import annotations

import heapq
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from es.distributed.swarm.volunteers import Volunteer

_RANDOM = secrets.SystemRandom()


class Offer(NamedTuple):
    jobs: list[int]
    audited: set[int]


def offers(
    jobs: Sequence[int], volunteers: Sequence[Volunteer], own_seconds: float, queued: int, most: int, audit: float
) -> dict[Volunteer, Offer]:
    """Each job in turn goes to the volunteer that would finish it first, while that is before the host would.

    The host takes `own_seconds` for a job, has `queued` besides these, and always keeps one, to judge others by.
    A volunteer gets at most `most`. `audit` is the least share of them that is checked.
    """
    left = list(jobs)
    load = len(jobs) + queued
    finishes = [(volunteer.seconds_for(1), place) for place, volunteer in enumerate(volunteers)]
    heapq.heapify(finishes)
    found: dict[Volunteer, Offer] = {}
    while left and finishes and load > 1 and finishes[0][0] < load * own_seconds:
        _, place = heapq.heappop(finishes)
        volunteer = volunteers[place]
        offer = found.setdefault(volunteer, Offer([], set()))
        job = left.pop(_RANDOM.randrange(len(left)))  # so that a job's number tells nothing of an audit
        if _RANDOM.random() < volunteer.credit.audit_share(audit, len(offer.jobs)):
            offer.audited.add(job)
        else:
            load -= 1
        offer.jobs.append(job)
        if len(offer.jobs) < most:
            heapq.heappush(finishes, (volunteer.seconds_for(len(offer.jobs) + 1), place))
    return found
