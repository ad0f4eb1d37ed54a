"""Searches whose workers do not wait for one another. A simulated clock stands for the run times."""

import heapq
import json

import numpy as np
import pytest

import es
from es.distributed.transport import Transport
from es.search.folder import Outcome
from es.search.minimizer import run_search
from es.search.plan import SearchPlan
from es.search.pools import Pool
from tests.processes import PROGRAMS, printed


class Clocked(Pool):
    size = 8

    def __init__(self, f, spread=1.0, killed_after=None):
        super().__init__(self)
        self.f, self.spread, self.killed_after, self.finished = f, spread, killed_after, []
        self.random, self.now, self.ends, self.busy = np.random.default_rng(0), 0.0, [], 0.0

    def __call__(self, points, places):
        for place in places:
            if len(self.finished) == self.killed_after:
                raise KeyboardInterrupt
            self.finished.append(tuple(points[place]))
            yield place, Outcome(np.array([self.f(points[place])]), self.random.lognormal(0, self.spread))

    def start(self, row):
        assert len(self.running) < self.size
        self.busy += (seconds := self.random.lognormal(0, self.spread))
        heapq.heappush(self.ends, self.now + seconds)
        self.running[self.now + seconds] = row

    def collect(self):
        self.now = heapq.heappop(self.ends)
        return (row := self.running.pop(self.now)), self._outcome(row)


def search(pool, subject, budget, **options):
    return run_search(SearchPlan(subject, "cma", {}, budget, workers=8, **options), pool, Transport(), None, False)


def ellipsoid(x):
    return [np.geomspace(1, 1e4, len(x)) @ np.cumsum(x) ** 2]


def test_workers_stay_busy_and_need_few_more_evaluations(caplog):
    waiting = search(Clocked(ellipsoid), np.ones(6), 9000, target=1e-9, asynchronous=False, least_population=16)
    assert "run times vary" not in caplog.text
    result = search(pool := Clocked(ellipsoid), np.ones(6), 9000, target=1e-9, least_population=16)
    assert "run times vary" in caplog.text
    assert (result.message, result.nfev, pool.running) == ("target", len(pool.finished), {})
    assert result.nfev < 1.25 * waiting.nfev
    assert pool.busy / pool.now > 0.97 * 8


def test_even_run_times_leave_the_search_as_it_is_on_one_worker():
    result = search(Clocked(ellipsoid, spread=0.1), np.ones(3), 300)
    assert result.fun == es.minimize(lambda x: ellipsoid(x)[0], np.ones(3), max_evaluations=300).fun


def test_a_restart_is_not_drawn_back_by_the_points_of_the_run_before(monkeypatch):
    first_told, tell_late = {}, es.CMAES.tell_late

    def noted(strategy, rows, losses):
        first_told.setdefault(strategy.seed, losses.min())
        tell_late(strategy, rows, losses)

    monkeypatch.setattr(es.CMAES, "tell_late", noted)
    result = search(Clocked(lambda x: [1 + x @ x]), np.full(2, 3.0), 3000, asynchronous=True)
    assert len(first_told) > 2
    assert result.fun == pytest.approx(1)
    assert min(first_told.values()) > 2


@pytest.mark.parametrize("objectives", [1, 2])
def test_a_killed_search_pays_for_no_finished_evaluation_twice(objectives, tmp_path):
    def f(x):
        return [*[(x[0] - 0.3) ** 2 + (x[1] - 7) ** 2, (x[0] - 1) ** 2][:objectives], x[0] - 0.5]

    space, pools = {"x": es.Float(-2, 2), "n": es.Int(0, 9)}, [Clocked(f, killed_after=after) for after in (101, 77)]
    options = {"out": tmp_path, "objectives": objectives, "is_constrained": True}
    for pool in pools:
        with pytest.raises(KeyboardInterrupt):
            search(pool, space, 400, **options)
    result = search(last := Clocked(f), space, 400, **options)
    paid = [*pools[0].finished, *pools[1].finished[2:], *last.finished[2:]]  # A resume checks the function twice.
    lines = list(map(json.loads, (tmp_path / "evaluations.jsonl").read_text().splitlines()))
    assert len(paid) == len(set(paid)) == result.nfev == 400
    assert sorted(line["index"] for line in lines) == list(range(400))
    assert result.feasible
    assert min(np.ravel(line["value"])[0] for line in lines) < 0.01


def test_a_space_that_runs_out_of_points_ends_the_search():
    result = search(pool := Clocked(lambda x: [x.sum()]), {"a": es.Int(0, 3), "b": es.Int(0, 2)}, 99, asynchronous=True)
    assert (result.message, result.fun, len(pool.finished)) == ("exhausted", 0, 12)


def test_a_method_that_needs_whole_generations_is_refused():
    with pytest.raises(es.InputError, match="neither noisy nor batched"):
        es.minimize(sum, [0.0], noisy=True, asynchronous=True)


@pytest.mark.parametrize("library", ["openmpi", "mpich"])
def test_ranks_do_not_wait_for_a_slow_one(library, request, tmp_path):
    (found,) = printed(request.getfixturevalue(library).python(3, PROGRAMS / "not_waiting.py", tmp_path))
    first, *others = found["ranks"]
    assert all(rank["results"] == first["results"] for rank in others)
    assert sum(rank["calls"] for rank in found["ranks"]) == 300
    assert first["calls"] < 50  # It is the slow one, and the others still get their points.
    assert first["results"]["best"] < 1e-4
    assert first["results"]["stopped"] == "callback"
    assert len(first["results"]["front"]) > 10
    assert all("must return numbers" in rank["fault"] and rank["main thread"] for rank in found["ranks"])
    assert len((tmp_path / "evaluations.jsonl").read_text().splitlines()) == 300
