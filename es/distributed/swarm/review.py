"""Checking returns that have already been used: all those of a liar, and the last of a volunteer that has stopped."""

from __future__ import annotations

from collections.abc import Callable

from es.core.protocols import Leader
from es.distributed.swarm import judging
from es.distributed.swarm.audit_log import SAVE_EVERY, AuditLog
from es.distributed.swarm.roll import Roll


class Review:
    """A volunteer that lies from some step on is caught by an audit, or else by the check of its last step."""

    def __init__(self, log: AuditLog, leader: Leader, roll: Roll, notify: Callable[[str], None]) -> None:
        self._log = log
        self._leader = leader
        self._roll = roll
        self._notify = notify

    def sound_steps(self, is_last: bool) -> int | None:
        """How many steps stand, if the next rested on a wrong return. The trainer is left as it is."""
        if not self._due(is_last):
            return None
        self._log.follow()
        if not (due := self._due(is_last)):
            return None
        leader = self._leader
        state, controls = leader.state(with_frozen=False), leader.situation()[0]
        try:
            sound = self._first_wrong(due)
        finally:
            leader.load(state)
            leader.set_controls(controls)
        if sound is None:
            for key in due:
                del self._log.last_used[key]
        else:
            self._notify(f"step {sound + 1} rested on wrong returns, so the run is redone from there")
        return sound

    def _due(self, is_last: bool) -> dict[str, int]:
        """The volunteers to check, each with the generation to begin at."""
        present = {volunteer.key for volunteer in self._roll.volunteers.values()}
        due = {}
        for key, last in self._log.last_used.items():
            if self._roll.is_evicted(key):
                due[key] = 0
            elif is_last or key not in present or self._leader.generation - last >= SAVE_EVERY:
                due[key] = last
        return due

    def _first_wrong(self, due: dict[str, int]) -> int | None:
        log, leader = self._log, self._leader
        reached = None
        for generation, key, claim in log.claims(due):
            log.revisit(generation, reached)
            reached = generation
            leader.adopt(claim.controls, claim.plan, claim.graphs)
            work = leader.work(log.step(generation)[1])
            if judging.holds(claim.returns, work, claim.rounding):
                continue
            if self._roll.is_evicted(key):
                return generation
            if judging.holds(claim.hosts, work, claim.rounding):
                self._roll.evict(key, claim.name)
                return self._first_wrong(due | {key: 0})
            self._notify(
                f"the last chunks of volunteer {claim.name!r} cannot be checked, as the host's own losses of step "
                f"{generation + 1} do not repeat: the loss, the chunks or the model's mode have changed since"
            )
        return None
