"""One generation at the host: lend jobs, do the rest, check what comes back, and take back what is late."""

from __future__ import annotations

import heapq
import itertools
import secrets
import statistics
import time
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from es.core.protocols import Audit, Checks, Gathered, Leader, Proof, Share, Work
from es.distributed.swarm import audit as judging
from es.distributed.swarm import messages
from es.distributed.swarm.peers import PROBATION, Answer, Loan, Roll, Volunteer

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


LEAST_AUDIT = 0.03
_SLACK = 0.25  # of its expected time, by which a lease may be late
_STALE = 8  # generations without a lease, after which a volunteer's speed is measured again


class Round:
    """`paces` has the seconds of the host's last jobs, and is added to."""

    def __init__(
        self, work: Work, checks: Checks, audit: Audit, leader: Leader, roll: Roll, paces: deque[float]
    ) -> None:
        self.seconds_waited = 0.0
        self.contributed: dict[Volunteer, int] = {}  # chunks
        self._work = work
        self._sizes = np.diff(work.edges)
        self._checks = checks
        self._audit = audit
        self._leader = leader
        self._roll = roll
        self._paces = paces
        self._own: dict[int, Share] = {}
        self._lent: dict[int, tuple[Volunteer, Share]] = {}  # accepted, and not done by the host
        self._queue: deque[int] = deque()
        self._awaited: set[Loan] = set()
        self._audited: set[int] = set()  # of all loans
        self._served: set[Volunteer] = set()  # those that have had a lease
        self._answers: list[Answer] = []  # that wait for their audits

    def run(self) -> Gathered:
        jobs = range(len(self._work.costs))
        self._answers += self._roll.answers()
        self._judge()
        self._queue += jobs
        while self._queue or len(self._own.keys() | self._lent.keys()) < len(jobs):
            self._deal()
            if self._queue:
                self._do(self._queue.popleft())
                self._answers += self._roll.answers()
            elif self._awaited:
                self._wait()
            self._judge()
            self._take_back_late()
        for volunteer, chunks in self.contributed.items():
            volunteer.credit.chunks += chunks
            volunteer.credit.steps += 1
        shares = [self._own[job] if job in self._own else self._lent[job][1] for job in jobs]
        tallies = [share.observed for share in shares if share.observed is not None]
        refusal = next((share.refusal for share in shares if share.refusal), None)
        numbers = np.concatenate([share.numbers for share in shares])
        return Gathered(numbers, np.sum(tallies, 0) if tallies else None, refusal)

    def claims(self) -> dict[str, judging.Claim]:
        """By volunteer, the returns that `run` has used unchecked."""
        used: dict[tuple[str, str], dict[int, Share]] = {}
        for job, (volunteer, share) in self._lent.items():
            if job not in self._own:
                used.setdefault((volunteer.key, volunteer.credit.name), {})[job] = share
        if not used:
            return {}
        as_sums = self._work.as_sums
        hosts = judging.Returns.of(dict([next(iter(self._own.items()))]), as_sums)
        terms = hosts, self._audit.rounding, *self._leader.situation()
        return {key: judging.Claim(name, judging.Returns.of(used[key, name], as_sums), *terms) for key, name in used}

    def _do(self, job: int) -> None:
        if job not in self._own and (job in self._audited or job not in self._lent):
            start = time.perf_counter()
            self._own[job] = self._work.run(range(job, job + 1))
            self._paces.append(time.perf_counter() - start)

    def _wait(self) -> None:
        start = time.perf_counter()
        self._answers += self._roll.answers(min(loan.deadline or 0 for loan in self._awaited) - start)
        self.seconds_waited += time.perf_counter() - start

    @cached_property
    def _proof(self) -> Proof:
        return self._leader.proof()

    @cached_property
    def _most_jobs(self) -> int:
        """That fit in a result."""
        each = 8 * int(self._sizes.max()) + self._work.observed_bytes + 16
        return min(messages.MOST_JOBS, (messages.TO_HOST_BYTES - 1024) // each)

    def _deal(self) -> None:
        """Share the host's queue with the volunteers that are free. One that comes late to a long step still helps."""
        generation = self._leader.generation
        free = [one for one in self._roll.volunteers.values() if one.is_free(generation) and self._most_jobs]
        if not free:
            return
        kept = [job for job in self._queue if job in self._audited]
        jobs = [job for job in self._queue if job not in self._audited and job not in self._lent]
        trusted = [one for one in free if one.is_trusted and self._paces]
        pace = statistics.median_low(self._paces or [0])
        made = offers(jobs, trusted, pace, len(kept), self._most_jobs, self._audit.share or LEAST_AUDIT)
        for volunteer, offer in made.items():
            expected = volunteer.seconds_for(len(offer.jobs))
            self._awaited.add(self._lend(volunteer, offer, expected + max(_SLACK * expected, pace)))
            kept += offer.audited
        leased = {job for offer in made.values() for job in offer.jobs}
        self._queue = deque([*kept, *(job for job in jobs if job not in leased)])
        for volunteer in free:
            is_due = not volunteer.is_trusted or abs(generation - volunteer.last_lent) >= _STALE
            if is_due and volunteer not in self._served:
                self._try_out(volunteer)

    def _try_out(self, volunteer: Volunteer) -> None:
        """Lend jobs that the host does anyway, and wait for none: that shows its honesty and its speed at no cost."""
        count = min(self._most_jobs, max(1, PROBATION - volunteer.credit.agreed))
        jobs = list(itertools.islice(itertools.chain(self._own, self._queue), count))
        self._lend(volunteer, Offer(jobs, set(jobs)), None)

    def _lend(self, volunteer: Volunteer, offer: Offer, seconds: float | None) -> Loan:
        jobs, proof, generation = sorted(offer.jobs), self._proof, self._leader.generation
        lease = messages.Lease(generation, jobs, self._checks.batch, *self._leader.situation())
        self._roll.send(volunteer, messages.encode(lease))
        start = time.perf_counter()
        deadline = None if seconds is None else start + seconds
        volunteer.loan = Loan(jobs, offer.audited, self._own, self._sizes, proof, self._audit.rounding, start, deadline)
        volunteer.last_lent = generation
        self._audited |= offer.audited
        self._served.add(volunteer)
        return volunteer.loan

    def _take_back_late(self) -> None:
        now = time.perf_counter()
        unanswered = self._awaited - {answer.loan for answer in self._answers}
        if late := {loan for loan in unanswered if now >= (loan.deadline or 0)}:
            self._awaited -= late
            self._queue_missing([job for loan in late for job in loan.jobs])

    def _queue_missing(self, jobs: list[int]) -> None:
        self._queue += sorted(set(jobs) - self._own.keys() - self._lent.keys() - set(self._queue))

    def _judge(self) -> None:
        answers, self._answers = self._answers, []
        for answer in answers:
            if not self._is_settled(answer):
                self._answers.append(answer)
            elif answer.loan in self._awaited:
                self._awaited.remove(answer.loan)
                self._queue_missing(answer.loan.jobs)

    def _is_settled(self, answer: Answer) -> bool:
        """Accept its returns, or evict its volunteer. False if the host must first do some of the jobs itself."""
        volunteer, loan, result = answer
        is_current = loan.own is self._own
        if result is None or volunteer.credit.evicted or not (is_current or loan.own):
            return True
        if is_current and not (self._own and loan.audited <= self._own.keys()):
            return False
        claims = self._claims(loan, result)
        as_sums = self._work.as_sums
        if claims is None or not all(
            judging.agree(claim, loan.own[job], loan.rounding, as_sums)
            for job, claim in claims.items()
            if job in loan.own
        ):
            self._evict(volunteer)
            return True
        unchecked = {job: claim for job, claim in claims.items() if job not in loan.own}
        if is_current:
            usual = judging.Usual(self._own.values(), as_sums)
            if odd := [job for job, claim in unchecked.items() if not usual.holds(claim)]:
                loan.audited.update(odd)
                self._audited.update(odd)
                self._queue += odd
                return False
            self._lent |= {job: (volunteer, claim) for job, claim in unchecked.items()}
            if claims:
                self.contributed[volunteer] = self.contributed.get(volunteer, 0) + len(claims)
        volunteer.credit.returned += len(claims)
        volunteer.credit.agreed += len(claims) - len(unchecked)
        return True

    def _claims(self, loan: Loan, result: messages.Result) -> dict[int, Share] | None:
        """By job. None if one has the wrong size."""
        claims = {}
        for job, found in zip(loan.jobs, result.found, strict=True):
            if found is not None:
                claim = judging.as_share(found, int(loan.sizes[job]), next(iter(loan.own.values())))
                if claim is None:
                    return None
                claims[job] = claim
        return claims

    def _evict(self, volunteer: Volunteer) -> None:
        volunteer.credit.evicted = True  # The roll forgets one that hangs up before it has helped.
        self._roll.evict(volunteer.key, volunteer.credit.name)
        tainted = [job for job, (who, _) in self._lent.items() if who.credit is volunteer.credit]
        for job in tainted:
            del self._lent[job]
        self.contributed = {who: count for who, count in self.contributed.items() if who.credit is not volunteer.credit}
        self._queue_missing(tainted)
