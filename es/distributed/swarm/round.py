"""One generation at the host: lend jobs, do the rest, check what comes back, and take back what is late."""

from __future__ import annotations

import heapq
import itertools
import secrets
import statistics
import time
from collections import Counter, deque
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from es.core.protocols import Gathered, Share, Work
from es.distributed.swarm import messages
from es.distributed.swarm.audit import Claim, JobResults
from es.distributed.swarm.messages import Conditions, Lease, Proof
from es.distributed.swarm.peers import PROBATION, Loan, Peers, Volunteer
from es.distributed.transport import Audit

if TYPE_CHECKING:
    from es.trainer import Trainer

_LEAST_AUDIT = 0.03
_SLACK = 0.25  # of its expected time, by which a lease may be late
_STALE = 8  # generations without a lease, after which a volunteer's speed is measured again
_OUTLIER = 1000.0  # times the largest of the host's own numbers
_RANDOM = secrets.SystemRandom()


class Round:
    """`batch` is the batch's checksum. `job_seconds` has the times of the host's last jobs, and is added to."""

    def __init__(
        self, work: Work, batch: int, audit: Audit, trainer: Trainer, peers: Peers, job_seconds: deque[float]
    ) -> None:
        self.seconds_waited = 0.0
        self.contributed: Counter[Volunteer] = Counter()  # chunks
        self._work = work
        self._sizes = np.diff(work.edges)
        self._batch = batch
        self._audit = audit
        self._trainer = trainer
        self._generation = trainer.strategy.generation
        self._peers = peers
        self._job_seconds = job_seconds
        self._queue = deque(range(len(work.costs)))  # the jobs that the host has yet to do or lend
        self._own: dict[int, Share] = {}  # the results of those that it has done
        self._accepted: dict[int, tuple[Volunteer, Share]] = {}  # results of others, unchecked
        self._audited: set[int] = set()  # jobs that are lent, and that the host secretly does as well
        self._deadlines: dict[Loan, float] = {}  # of the loans that it waits for
        self._served: set[Volunteer] = set()  # those that have had a lease
        self._answered: list[Loan] = []  # and not yet judged
        result_bytes = 8 * int(self._sizes.max()) + work.observed_bytes + 16
        self._most_jobs = min(messages.MOST_JOBS, (messages.TO_HOST_BYTES - 1024) // result_bytes)  # in one answer

    def run(self) -> Gathered:
        jobs = range(len(self._sizes))
        self._judge(self._peers.listen())
        while self._queue or len(self._own.keys() | self._accepted.keys()) < len(jobs):
            self._deal()
            if self._queue:
                self._do(self._queue.popleft())
                self._judge(self._peers.listen())
            else:
                self._judge(self._wait())
            now = time.perf_counter()
            for loan, deadline in list(self._deadlines.items()):
                if now >= deadline and loan not in self._answered:
                    self._take_back(loan)
        for volunteer, chunks in self.contributed.items():
            volunteer.credit.chunks += chunks
            volunteer.credit.steps += 1
        shares = [self._own[job] if job in self._own else self._accepted[job][1] for job in jobs]
        tallies = [share.observed for share in shares if share.observed is not None]
        fallback_reason = next((share.fallback_reason for share in shares if share.fallback_reason), None)
        numbers = np.concatenate([share.numbers for share in shares])
        return Gathered(numbers, np.sum(tallies, 0) if tallies else None, fallback_reason)

    def claims(self) -> dict[str, Claim]:
        """By volunteer's key, the returns that `run` has used unchecked."""
        used: dict[tuple[str, str], dict[int, Share]] = {}
        for job, (volunteer, share) in self._accepted.items():
            if job not in self._own:
                used.setdefault((volunteer.key, volunteer.credit.name), {})[job] = share
        if not used:
            return {}
        hosts = JobResults.of(dict([next(iter(self._own.items()))]), self._work)
        common = hosts, self._audit.rounding, Conditions.of(self._trainer)
        return {key: Claim(name, JobResults.of(shares, self._work), *common) for (key, name), shares in used.items()}

    def _do(self, job: int) -> None:
        if job not in self._own and (job in self._audited or job not in self._accepted):
            start = time.perf_counter()
            self._own[job] = self._work.run(range(job, job + 1))
            self._job_seconds.append(time.perf_counter() - start)

    def _wait(self) -> list[Loan]:
        start = time.perf_counter()
        answered = self._peers.listen(min(self._deadlines.values(), default=start) - start)
        self.seconds_waited += time.perf_counter() - start
        return answered

    def _deal(self) -> None:
        """Share the host's queue with the volunteers that are free. One that comes late to a long step still helps."""
        free = [one for one in self._peers.volunteers.values() if one.is_free(self._generation) and self._most_jobs]
        if self._job_seconds and (trusted := [one for one in free if one.is_trusted]):
            own_seconds = statistics.median_low(self._job_seconds)
            for volunteer, jobs in self._share_out(trusted, own_seconds).items():
                loan, expected = self._lend(volunteer, jobs), volunteer.seconds_for(len(jobs))
                self._deadlines[loan] = loan.start + expected + max(_SLACK * expected, own_seconds)
        for volunteer in free:
            is_due = not volunteer.is_trusted or abs(self._generation - volunteer.last_lent) >= _STALE
            if is_due and volunteer not in self._served:
                # Jobs that the host does anyway, and waits for none of, show its honesty and its speed at no cost.
                count = min(self._most_jobs, max(1, PROBATION - volunteer.credit.agreed))
                jobs = list(itertools.islice(itertools.chain(self._own, self._queue), count))
                self._audited.update(jobs)
                self._lend(volunteer, jobs)

    def _share_out(self, volunteers: list[Volunteer], own_seconds: float) -> dict[Volunteer, list[int]]:
        """Each job in turn goes to the volunteer that would finish it first, while that is before the host would.

        The host takes `own_seconds` for a job. It keeps the audited ones, and always at least one, to judge others by.
        """
        kept = [job for job in self._queue if job in self._audited]
        left = [job for job in self._queue if job not in self._audited and job not in self._accepted]
        finishes = [(volunteer.seconds_for(1), place) for place, volunteer in enumerate(volunteers)]
        heapq.heapify(finishes)
        lent: dict[Volunteer, list[int]] = {}
        while left and finishes and (load := len(kept) + len(left)) > 1 and finishes[0][0] < load * own_seconds:
            _, place = heapq.heappop(finishes)
            volunteer = volunteers[place]
            jobs = lent.setdefault(volunteer, [])
            job = left.pop(_RANDOM.randrange(len(left)))  # so that a job's number tells nothing of an audit
            if _RANDOM.random() < volunteer.credit.audit_share(self._audit.share or _LEAST_AUDIT, len(jobs)):
                kept.append(job)
            jobs.append(job)
            if len(jobs) < self._most_jobs:
                heapq.heappush(finishes, (volunteer.seconds_for(len(jobs) + 1), place))
        self._audited.update(kept)
        self._queue = deque(kept + left)
        return lent

    @cached_property
    def _proof(self) -> Proof:
        return Proof.of(self._trainer)

    def _lend(self, volunteer: Volunteer, jobs: list[int]) -> Loan:
        lease = Lease(self._generation, sorted(jobs), self._batch, Conditions.of(self._trainer))
        volunteer.loan = Loan(volunteer, lease.jobs, self._own, self._sizes, self._proof)
        volunteer.last_lent = self._generation
        self._peers.send(volunteer, messages.encode(lease))
        self._served.add(volunteer)
        return volunteer.loan

    def _take_back(self, loan: Loan) -> None:
        if self._deadlines.pop(loan, None) is not None:
            self._queue_missing(loan.jobs)

    def _queue_missing(self, jobs: list[int]) -> None:
        self._queue += sorted(set(jobs) - self._own.keys() - self._accepted.keys() - set(self._queue))

    def _judge(self, answered: list[Loan]) -> None:
        loans, self._answered = self._answered + answered, []
        for loan in loans:
            if self._settle(loan):
                self._take_back(loan)
            else:
                self._answered.append(loan)

    def _settle(self, loan: Loan) -> bool:
        """Accept its returns, or evict its volunteer. False if the host must first do some of the jobs itself."""
        volunteer, is_current = loan.volunteer, loan.own is self._own
        if loan.found is None or volunteer.credit.evicted or not (is_current or loan.own):
            return True
        if is_current and not (self._own and self._audited.intersection(loan.jobs) <= self._own.keys()):
            return False
        claimed: dict[int, Share] = {}
        for job, found in zip(loan.jobs, loan.found, strict=True):
            if found is not None:
                share = found.as_share(int(loan.sizes[job]), next(iter(loan.own.values())))
                if share is None or (job in loan.own and not self._agree(share, loan.own[job])):
                    self._evict(volunteer)
                    return True
                claimed[job] = share
        unchecked = {job: share for job, share in claimed.items() if job not in loan.own}
        if is_current and claimed:
            if suspects := outliers(unchecked, self._own, self._work):
                self._audited.update(suspects)
                self._queue += suspects
                return False
            self._accepted |= {job: (volunteer, share) for job, share in unchecked.items()}
            self.contributed[volunteer] += len(claimed)
        volunteer.credit.returned += len(claimed)
        volunteer.credit.agreed += len(claimed) - len(unchecked)
        return True

    def _agree(self, claimed: Share, own: Share) -> bool:
        return JobResults.of({0: claimed}, self._work).agrees_with(
            JobResults.of({0: own}, self._work), self._audit.rounding
        )

    def _evict(self, volunteer: Volunteer) -> None:
        credit = volunteer.credit
        credit.evicted = True  # `Peers` has forgotten this credit if it hung up before it had helped.
        self._peers.evict(volunteer.key, credit.name)
        tainted = [job for job, (who, _) in self._accepted.items() if who.credit is credit]
        for job in tainted:
            del self._accepted[job]
        self.contributed = Counter({who: count for who, count in self.contributed.items() if who.credit is not credit})
        self._queue_missing(tainted)


@np.errstate(all="ignore")
def outliers(claimed: dict[int, Share], own: dict[int, Share], work: Work) -> list[int]:
    """The jobs whose results are not finite, or far larger than the host's own. One could wreck a run by itself."""

    def largest(share: Share) -> tuple[float, float]:
        sums = 0 if share.observed is None else work.as_sums(share.observed)
        return float(np.abs(share.numbers).max()), float(np.abs(sums).max())

    limits = _OUTLIER * np.nan_to_num([largest(share) for share in own.values()], nan=0, posinf=0).max(0).clip(min=1)
    return [job for job, share in claimed.items() if not (largest(share) <= limits).all()]
