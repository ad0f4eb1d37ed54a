"""One generation at the host: lend jobs, do the rest, check what comes back, and take back what is late."""

from __future__ import annotations

import heapq
import secrets
import statistics
import time
from functools import cached_property

import numpy as np

from es.core.protocols import Gathered, Share, Work
from es.distributed.swarm import messages
from es.distributed.swarm.audit import Claim, JobResults
from es.distributed.swarm.messages import Conditions, Lease, Proof
from es.distributed.swarm.peers import PROBATION, Loan, Peers, Volunteer
from es.distributed.transport import Audit

_LEAST_AUDIT = 0.03
_SLACK = 0.25  # of its expected time, by which a lease may be late
_STALE = 8  # generations without a lease, after which a volunteer's speed is measured again
_OUTLIER = 1000.0  # times the largest of the host's own numbers
_RANDOM = secrets.SystemRandom()


class Round:
    """The host's queue follows from what is known and what is lent. `batch` is the batch's checksum."""

    def __init__(self, work: Work, batch: int, audit: Audit, peers: Peers) -> None:
        self.seconds_waited = 0.0
        self.accepted: dict[str, dict[int, Share]] = {}  # the returns that came in time, by volunteer's key and job
        self._work, self._batch, self._audit, self._peers = work, batch, audit, peers
        self._sizes = np.diff(work.edges)
        self._jobs = range(len(work.costs))
        self._generation = peers.trainer.strategy.generation
        self._own: dict[int, Share] = {}  # the results of the jobs that the host has done
        self._audited: set[int] = set()  # jobs that are lent, and that the host secretly does as well
        self._served: set[Volunteer] = set()  # those that have had a lease
        result_bytes = 8 * int(self._sizes.max()) + work.observed_bytes + 16
        self._most_jobs = min(messages.MOST_JOBS, (messages.TO_HOST_BYTES - 1024) // result_bytes)  # in one answer

    def run(self) -> Gathered:
        peers = self._peers
        peers.listen()
        self._judge()
        while self._missing():
            self._deal()
            if not (queue := self._queue()):
                start = time.perf_counter()
                peers.listen(min((loan.deadline for loan in self._awaited()), default=start) - start)
                self.seconds_waited += time.perf_counter() - start
            for job in queue:
                start = time.perf_counter()
                self._own[job] = self._work.run(range(job, job + 1))
                peers.own_seconds.append(time.perf_counter() - start)
                if peers.listen() or peers.answered:
                    break
            self._judge()
        for key, returns in self.accepted.items():
            peers.credits[key].chunks += len(returns)
            peers.credits[key].steps += 1
        found = {job: share for source in (*self.accepted.values(), self._own) for job, share in source.items()}
        shares = [found[job] for job in self._jobs]
        tallies = [share.observed for share in shares if share.observed is not None]
        fallback_reason = next((share.fallback_reason for share in shares if share.fallback_reason), None)
        numbers = np.concatenate([share.numbers for share in shares])
        return Gathered(numbers, np.sum(tallies, 0) if tallies else None, fallback_reason)

    def claims(self) -> dict[str, Claim]:
        """By volunteer's key, the returns that the host has not checked."""
        claims, hosts = {}, dict([next(iter(self._own.items()))])
        for key, returns in self.accepted.items():
            if unchecked := {job: share for job, share in returns.items() if job not in self._own}:
                theirs, ours = JobResults.of(unchecked, self._work), JobResults.of(hosts, self._work)
                name, conditions = self._peers.credits[key].name, Conditions.of(self._peers.trainer)
                claims[key] = Claim(name, theirs, ours, self._audit.rounding, conditions)
        return claims

    def _missing(self) -> set[int]:
        """The jobs that nobody has done, and those that the host has yet to check."""
        return (set(self._jobs).difference(*self.accepted.values()) | self._audited) - self._own.keys()

    def _awaited(self) -> list[Loan]:
        """This generation's loans that are neither answered nor late."""
        now, loans = time.perf_counter(), (one.loan for one in self._peers.volunteers.values() if one.loan)
        return [loan for loan in loans if loan.own is self._own and loan.deadline > now]

    def _queue(self) -> list[int]:
        """What the host must do or lend. The checks come first."""
        missing, lent = self._missing(), (loan.jobs for loan in self._awaited() + self._peers.answered)
        return sorted(missing & self._audited) + sorted(missing.difference(self._audited, *lent))

    def _deal(self) -> None:
        """Share the host's queue with the volunteers that are free. One that comes late to a long step still helps."""
        free = [one for one in self._peers.volunteers.values() if one.is_free(self._generation) and self._most_jobs]
        if self._peers.own_seconds and (trusted := [one for one in free if one.is_trusted]):
            own_seconds = statistics.median_low(self._peers.own_seconds)
            for volunteer, jobs in self._share_out(trusted, own_seconds).items():
                loan, expected = self._lend(volunteer, jobs), volunteer.seconds_for(len(jobs))
                loan.deadline = loan.start + expected + max(_SLACK * expected, own_seconds)
        untimed = [one for one in free if not one.is_trusted or abs(self._generation - one.last_lent) >= _STALE]
        if due := [one for one in untimed if one not in self._served]:
            # Jobs that the host does anyway, and waits for none of, show their honesty and their speed at no cost.
            spare = [*self._own, *self._queue()][: self._most_jobs]
            for volunteer in due:
                loan = self._lend(volunteer, spare[: max(1, PROBATION - volunteer.credit.agreed)])
                self._audited.update(loan.jobs)

    def _share_out(self, volunteers: list[Volunteer], own_seconds: float) -> dict[Volunteer, list[int]]:
        """Each job in turn goes to the volunteer that would finish it first, while that is before the host would.

        The host takes `own_seconds` for a job. It keeps the audited ones, and always at least one, to judge others by.
        """
        queue = self._queue()
        load, left = len(queue), [job for job in queue if job not in self._audited]
        finishes = [(volunteer.seconds_for(1), place) for place, volunteer in enumerate(volunteers)]
        heapq.heapify(finishes)
        lent: dict[Volunteer, list[int]] = {}
        while left and finishes and load > 1 and finishes[0][0] < load * own_seconds:
            _, place = heapq.heappop(finishes)
            volunteer = volunteers[place]
            jobs = lent.setdefault(volunteer, [])
            job = left.pop(_RANDOM.randrange(len(left)))  # so that a job's number tells nothing of an audit
            if _RANDOM.random() < volunteer.credit.audit_share(self._audit.share or _LEAST_AUDIT, len(jobs)):
                self._audited.add(job)
            else:
                load -= 1
            jobs.append(job)
            if len(jobs) < self._most_jobs:
                heapq.heappush(finishes, (volunteer.seconds_for(len(jobs) + 1), place))
        return lent

    @cached_property
    def _proof(self) -> Proof:
        return Proof.of(self._peers.trainer)

    def _lend(self, volunteer: Volunteer, jobs: list[int]) -> Loan:
        lease = Lease(self._generation, sorted(jobs), self._batch, Conditions.of(self._peers.trainer))
        volunteer.loan = Loan(volunteer, lease.jobs, self._own, self._sizes, self._proof)
        volunteer.last_lent = self._generation
        volunteer.link.send(messages.encode(lease))
        self._served.add(volunteer)
        return volunteer.loan

    def _judge(self) -> None:
        self._peers.answered = [loan for loan in self._peers.answered if not self._settle(loan)]

    def _settle(self, loan: Loan) -> bool:
        """Accept its returns, or evict its volunteer. False if the host must first do some of the jobs itself."""
        key, credit, is_current = loan.volunteer.key, loan.volunteer.credit, loan.own is self._own
        if self._peers.is_evicted(key) or not (is_current or loan.own):
            return True
        if is_current and not (self._own and self._audited.intersection(loan.jobs) <= self._own.keys()):
            return False
        claimed: dict[int, Share] = {}
        for job, found in zip(loan.jobs, loan.found, strict=True):
            if found is not None:
                share = found.as_share(int(loan.sizes[job]), next(iter(loan.own.values())))
                if share is None or (job in loan.own and not self._agree(share, loan.own[job])):
                    self._peers.evict(key, credit.name)
                    self.accepted.pop(key, None)
                    return True
                claimed[job] = share
        unchecked = {job: share for job, share in claimed.items() if job not in loan.own}
        if is_current and claimed:
            if suspects := outliers(unchecked, self._own, self._work):
                self._audited.update(suspects)
                return False
            self.accepted.setdefault(key, {}).update(claimed)
        credit.returned += len(claimed)
        credit.agreed += len(claimed) - len(unchecked)
        return True

    def _agree(self, claimed: Share, own: Share) -> bool:
        theirs, ours = (JobResults.of({0: share}, self._work) for share in (claimed, own))
        return theirs.agrees_with(ours, self._audit.rounding)


@np.errstate(all="ignore")
def outliers(claimed: dict[int, Share], own: dict[int, Share], work: Work) -> list[int]:
    """The jobs whose results are not finite, or far larger than the host's own. One could wreck a run by itself."""

    def largest(share: Share) -> tuple[float, float]:
        sums = 0 if share.observed is None else work.as_sums(share.observed)
        return float(np.abs(share.numbers).max()), float(np.abs(sums).max())

    limits = _OUTLIER * np.nan_to_num([largest(share) for share in own.values()], nan=0, posinf=0).max(0).clip(min=1)
    return [job for job, share in claimed.items() if not (largest(share) <= limits).all()]
