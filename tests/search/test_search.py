"""`minimize` on expensive problems: the surrogate, constraints, noise, the log and warm starts."""

import base64
import contextlib
import dataclasses
import json
import math
import re
import shutil
from functools import partial, partialmethod

import numpy as np
import pytest
import torch
from scipy.optimize import rosen

import es
from es.cli import main
from es.core import checkpoint
from es.search.plan import SearchPlan
from tests.processes import PROGRAMS, printed

SPACE = {"rate": es.Float(1e-5, 1e-1, log=True), "layers": es.Int(1, 8), "act": es.Choice(["relu", "tanh"])}


def loss(point):
    return (math.log10(point["rate"]) + 2.5) ** 2 + (point["layers"] - 6) ** 2 + (point["act"] != "tanh")


def size(point):
    return point["rate"] * point["layers"] - 0.01


class Counted:
    """A function that remembers its points, and is interrupted at the call `fatal`."""

    def __init__(self, f, fatal=None):
        self.f, self.fatal, self.points = f, fatal, []

    def __call__(self, x):
        if len(self.points) == self.fatal:
            raise KeyboardInterrupt
        self.points.append(x)
        return self.f(x)


def plain(result):
    return dataclasses.replace(result, x=result.x if isinstance(result.x, dict) else result.x.tolist())


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def rippled(x):
    """A quadratic whose slopes mislead, as those of a simulator with a coarse grid do."""
    return float(np.arange(1, len(x) + 1) ** 2 @ (np.cumsum(x) - 1) ** 2 * (1 + 1e-3 * np.sin(1e9 * x.sum())))


@pytest.mark.parametrize("f", [rosen, rippled])
def test_the_surrogate_saves_most_evaluations(f):
    spent = {method: es.minimize(f, np.zeros(5), method=method, target=1e-8) for method in ("cma", "lq")}
    assert spent["lq"].message == "target"
    assert spent["lq"].nfev < spent["cma"].nfev / 3


@pytest.mark.parametrize("budget", [1, 2, 7, 40, 200])
@pytest.mark.parametrize("start", [np.zeros(3), torch.zeros(3)])
def test_the_surrogate_keeps_to_budget_and_bounds_and_reports_what_it_measured(start, budget):
    f = Counted(lambda x: float(((x - 2) ** 2).sum() + abs(x[0] - 0.3)))
    result = es.minimize(f, start, method="lq", lower=[0, 0, 0], upper=[1, 0, 5], max_evaluations=budget)
    assert (result.nfev, len(f.points), result.message) == (budget, budget, "max_evaluations")
    assert all(0 <= x[0] <= 1 and x[1] == 0 and 0 <= x[2] <= 5 and x.dtype == start.dtype for x in f.points)
    assert result.fun == min(map(f.f, f.points)) == f.f(result.x)


@pytest.mark.parametrize("method", ["cma", "lq"])
def test_failures_rank_worst(method):
    result = es.minimize(lambda x: rosen(x) if x[0] < 1.05 else math.nan, [1.1, 0], method=method, target=1e-6)
    assert result.message == "target"
    with pytest.raises(es.TrainingError, match="all of the first 7 evaluations gave NaN"):
        es.minimize(lambda point: math.nan, SPACE, method=method)


@pytest.mark.parametrize("method", ["cma", "lq"])
def test_a_space_is_searched_from_its_start_values(method):
    f = Counted(lambda point: -loss(point))
    start = {"rate": es.Float(1e-5, 1e-1, log=True, start=0.03), "act": es.Choice(["relu", "tanh"], start="tanh")}
    result = es.minimize(f, SPACE | start, method=method, maximize=True, max_evaluations=300)
    assert f.points[0] == {"rate": 0.03, "layers": 5, "act": "tanh"}
    assert result.x == {"rate": pytest.approx(10**-2.5, rel=1e-3), "layers": 6, "act": "tanh"}
    assert result.fun == -loss(result.x)


@pytest.mark.parametrize("method", ["cma", "lq"])
def test_no_point_of_a_small_space_is_paid_for_twice(method):
    f = Counted(lambda point: point["a"] * point["b"])
    result = es.minimize(f, {"a": es.Int(-2, 3), "b": es.Choice([3, 1, 2])}, method=method)
    assert (result.x, result.message, result.nfev, len(f.points)) == ({"a": -2, "b": 3}, "exhausted", 18, 18)


@pytest.mark.parametrize("method", ["cma", "lq", "snes"])
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_constrained_optimum_is_found_in_any_units(method, unit):
    def limits(x):
        return [unit * (1 - x[0] - x[1]), x[2] - 5]

    result = es.minimize(lambda x: x @ x, [-1, -1, 2], constraints=limits, method=method, max_evaluations=2000)
    assert result.feasible
    assert max(limits(result.x)) <= 0
    assert result.fun == pytest.approx(0.5, abs=1e-4)


@pytest.mark.parametrize("method", ["cma", "lq"])
def test_a_constraint_that_says_only_yes_or_no_is_met_from_far_inside_the_forbidden(method):
    call = {"constraints": lambda x: float(x.sum() < 4), "method": method, "max_evaluations": 600}
    results = [es.minimize(bowl, [0, 0], seed=seed, **call) for seed in range(4)]
    assert all(result.feasible for result in results)
    assert min(result.fun for result in results) < 8.1  # With "lq", about one seed in four stalls along the boundary.


@pytest.mark.parametrize("method", ["cma", "lq"])
def test_a_single_nan_for_all_constraints_is_a_failure_even_at_the_start(method):
    def limits(x):
        return math.nan if x[0] > 1.9 else 1 - x

    result = es.minimize(bowl, [2, 2], constraints=limits, method=method, max_evaluations=600)
    assert result.x == pytest.approx([1, 1], abs=0.01)


def test_a_batched_function_has_each_point_logged_and_resumes(tmp_path):
    call = {"x0": [2, 2], "batched": True, "chunk_size": 4, "max_evaluations": 40}
    whole = es.minimize(lambda x: (x**2).sum(1), **call)
    for budget in (15, 40):
        result = es.minimize(lambda x: (x**2).sum(1), **call | {"max_evaluations": budget, "out": tmp_path})
    logged = lines(tmp_path / "evaluations.jsonl")
    assert [(one["index"], one["value"]) for one in logged] == [
        (index, pytest.approx(bowl(np.array(one["x"])))) for index, one in enumerate(logged)
    ]
    assert (plain(result), len(logged)) == (plain(whole), 40)


def test_batched_constraints_give_the_same_search():
    alone = es.minimize(lambda x: (x**2).sum(), [2, 2], constraints=lambda x: 1 - x, max_evaluations=200)
    options = {"constraints": lambda x: 1 - x, "max_evaluations": 200, "batched": True}
    assert plain(es.minimize(lambda x: (x**2).sum(1), [2, 2], **options)) == plain(alone)


def test_it_says_so_when_nothing_is_feasible(caplog):
    result = es.minimize(lambda x: x[0], [3.0], constraints=lambda x: 1 + x @ x, max_evaluations=300, target=5)
    assert (result.feasible, result.message) == (False, "infeasible")
    assert abs(result.x[0]) < 0.01
    assert "no feasible point" in caplog.text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"constraints": lambda x: x[0] > 0}, "must return numbers"),
        ({"constraints": lambda x: None}, "must return numbers"),
        ({"constraints": lambda x: [-1] * (1 + (x[0] > 0))}, "as many numbers"),
        ({"constraints": [sum]}, "must be functions"),
        ({"noisy": True, "target": 0}, "lucky draw"),
        ({"noisy": True, "method": "lq"}, '"cma"'),
        ({"noisy": True, "max_evaluations": 9}, "at least 10"),
        ({"warm_start": "nowhere"}, "not the folder of a search"),
    ],
)
def test_bad_options_name_their_cause(options, words):
    with pytest.raises(es.InputError, match=words):
        es.minimize(rosen, [0, 0], **options)


def test_a_noisy_search_beats_the_luckiest_draw_and_is_honest():
    random, errors, gaps = np.random.default_rng(0), [], {True: [], False: []}
    for seed in range(8):
        for noisy in gaps:
            f = Counted(lambda x: x @ x + random.normal())
            result = es.minimize(f, np.full(4, 2.0), noisy=noisy, seed=seed, max_evaluations=1500)
            gaps[noisy].append(result.x @ result.x)
            if noisy:
                assert result.nfev == len(f.points) == 1500
                errors.append((result.fun - gaps[True][-1]) / result.standard_error)
    assert np.median(gaps[True]) < np.median(gaps[False]) / 4
    assert abs(np.mean(errors)) < 1
    assert 0.3 < np.std(errors) < 2


@pytest.mark.parametrize("seed", range(4))
def test_a_noisy_recommendation_is_feasible(seed):
    random = np.random.default_rng(seed)
    options = {"constraints": size, "noisy": True, "seed": seed, "max_evaluations": 600}
    result = es.minimize(lambda point: loss(point) + 0.05 * random.normal(), SPACE, **options)
    assert result.feasible
    assert size(result.x) <= 0
    assert loss(result.x) < 0.2


def steady_noise(point):
    return loss(point) + math.sin(1e9 * point["rate"])


RECHECKED = 2  # evaluations that a resumed search spends on making sure of its function
CALLS = {
    "vector": (rosen, [0, 0, 0], {"restarts": "bipop", "tolfun": 0.1}),
    "lq": (rosen, [0, 0, 0], {"method": "lq"}),
    "constrained": (loss, SPACE, {"constraints": size}),
    "noisy": (steady_noise, SPACE, {"noisy": True}),
}


@pytest.fixture
def checkpoints(request, monkeypatch):
    """Before every generation, or only before the first."""
    monkeypatch.setattr("es.search.loop._CHECKPOINT_SHARE", {"always": math.inf, "once": 1e-12}[request.param])


@pytest.mark.parametrize("checkpoints", ["always", "once"], indirect=True)
@pytest.mark.parametrize("name", CALLS)
def test_an_interrupted_search_pays_for_nothing_twice_and_ends_the_same(name, checkpoints, tmp_path):
    f, start, options = CALLS[name]
    options = options | {"max_evaluations": 400}
    whole, paid = es.minimize(f, start, **options), 0
    for fatal in (3, 100, 294):
        with pytest.raises(KeyboardInterrupt):
            es.minimize(Counted(f, fatal + RECHECKED * (paid > 0)), start, out=tmp_path, **options)
        paid += fatal
        assert len(lines(tmp_path / "evaluations.jsonl")) == paid
        with (tmp_path / "evaluations.jsonl").open("a") as log:
            log.write('{"index": 7, "x"')
    assert plain(es.minimize(Counted(f, 3 + RECHECKED), start, out=tmp_path, **options)) == plain(whole)
    assert plain(es.minimize(Counted(f, RECHECKED), start, out=tmp_path, **options)) == plain(whole)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["best"], summary["value"]) == (plain(whole).x, whole.fun)


@pytest.mark.parametrize("checkpoints", ["always"], indirect=True)
@pytest.mark.parametrize("name", CALLS)
def test_a_resumed_search_goes_on_from_its_checkpoint(name, checkpoints, tmp_path):
    f, start, options = CALLS[name]
    call, before, after = options | {"x0": start, "max_evaluations": 80, "out": tmp_path}, [], []
    with pytest.raises(KeyboardInterrupt):
        es.minimize(Counted(f, 20), callback=before.append, **call)
    result = es.minimize(f, callback=after.append, **call)
    assert [one.nit for one in before + after] == list(range(1, result.nit + 1))
    assert len(lines(tmp_path / "generations.jsonl")) == result.nit
    assert plain(result) == plain(es.minimize(f, **call | {"out": None}))
    assert set(json.loads((tmp_path / "search.json").read_text())["files"]) == {
        path.name for path in tmp_path.iterdir()
    }


def test_a_search_whose_checkpoint_is_damaged_goes_on_from_its_log(tmp_path, caplog):
    first = es.minimize(rosen, [0, 0], out=tmp_path, max_evaluations=100)
    (tmp_path / "checkpoint.safetensors").write_bytes(b"nonsense" * 9)
    result = es.minimize(Counted(rosen, 200 + RECHECKED), [0, 0], out=tmp_path, max_evaluations=300)
    assert (result.nfev, result.fun < first.fun, result.nit > first.nit) == (300, True, True)
    assert "damaged" in caplog.text


@pytest.mark.parametrize("checkpoints", ["always"], indirect=True)
@pytest.mark.parametrize("name", ["vector", "lq", "constrained"])
def test_a_finished_search_can_be_given_more(name, checkpoints, tmp_path):
    f, start, options = CALLS[name]
    es.minimize(f, start, out=tmp_path, max_evaluations=101, **options)
    longer = es.minimize(Counted(f, 199 + RECHECKED), start, out=tmp_path, max_evaluations=300, **options)
    assert plain(longer) == plain(es.minimize(f, start, max_evaluations=300, **options))


def test_a_folder_is_never_given_to_another_search(tmp_path):
    es.minimize(loss, SPACE, out=tmp_path, max_evaluations=30)
    before = contents(tmp_path)
    for words, start, options in [
        ("seed was 0 and is now 1", SPACE, {"seed": 1}),
        ("the variable layers was", SPACE | {"layers": es.Int(1, 9)}, {}),
        ("more than the 20", SPACE, {"max_evaluations": 20}),
    ]:
        with pytest.raises(es.InputError, match=words):
            es.minimize(loss, start, out=tmp_path, **options)
    assert contents(tmp_path) == before
    with pytest.raises(es.InputError, match="another job"):
        es.minimize(loss, SPACE, out=tmp_path, callback=lambda _: es.minimize(loss, SPACE, out=tmp_path))
    es.minimize(loss, SPACE, out=tmp_path, max_evaluations=30)
    (tmp_path / "search.json").unlink()
    with pytest.raises(es.InputError, match="not the folder of a search"):
        es.minimize(loss, SPACE, out=tmp_path)


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


def test_a_damaged_log_is_refused(tmp_path):
    es.minimize(rosen, [0, 0], out=tmp_path, max_evaluations=30)
    rows = (tmp_path / "evaluations.jsonl").read_text().splitlines()
    (tmp_path / "evaluations.jsonl").write_text("\n".join([*rows[:3], "nonsense", *rows[4:]]) + "\n")
    before = contents(tmp_path)
    with pytest.raises(es.InputError, match="damaged in line 4"):
        es.minimize(rosen, [0, 0], out=tmp_path, max_evaluations=40)
    assert contents(tmp_path) == before


def bowl(x):
    return float(x @ x)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"f": lambda x: bowl(x - 6)}),
        ({}, {"f": lambda x: 2 * bowl(x)}),
        ({}, {"f": lambda x: bowl(x) if x.any() else 1.0}),
        ({}, {"f": lambda x: math.nan}),
        ({"f": lambda x: 1e-18 * bowl(x)}, {"f": lambda x: 1e-18 * bowl(x - 6)}),
        ({"f": lambda x: 1e9 + bowl(x)}, {"f": lambda x: 1e9 + bowl(x - 1)}),
        ({"constraints": lambda x: x[0] - 1}, {"constraints": lambda x: x[0] + 1}),
        ({"constraints": lambda x: x[0] - 1}, {"constraints": lambda x: x - 1}),
    ],
)
@pytest.mark.parametrize("budget", [60, 90], ids=["finished", "given more"])
def test_the_folder_of_another_function_is_refused(before, after, budget, tmp_path):
    call = {"f": bowl, "x0": [0, 0], "out": tmp_path}
    es.minimize(**call | before, max_evaluations=60)
    stored = contents(tmp_path)
    with pytest.raises(es.InputError, match="another function: a point that gave"):
        es.minimize(**call | after, max_evaluations=budget)
    assert contents(tmp_path) == stored


@pytest.mark.parametrize("noisy", [False, True], ids=["undeclared", "declared"])
def test_noise_and_rounding_are_no_change_of_the_function(noisy, tmp_path):
    random = np.random.default_rng(0)
    call = {"x0": [2, 2], "noisy": noisy, "max_evaluations": 120, "constraints": lambda x: x[0] - 9, "out": tmp_path}
    first = es.minimize(lambda x: bowl(x) + random.normal(), **call)
    call["constraints"] = lambda x: (x[0] - 9) * (1 + 1e-7)
    for _ in range(10):
        assert plain(es.minimize(lambda x: bowl(x) + random.normal(), **call)) == plain(first)
    with pytest.raises(es.InputError, match="another function"):
        es.minimize(lambda x: bowl(x - 3) + random.normal(), **call)
    with pytest.raises(es.InputError, match="another function"):
        es.minimize(lambda x: bowl(x - 6) * random.lognormal(), **call)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, random: float(random.random() < min(0.9, 0.1 + bowl(x))),
        lambda x, random: float(random.random() > 0.03),
        lambda x, random: bowl(x) - (random.random() < 0.3),
        lambda x, random: bowl(x) + random.standard_cauchy(),
        lambda x, random: bowl(x) if random.random() < 0.7 else math.nan,
    ],
    ids=["wins", "rare wins", "bonus", "heavy tails", "crashes"],
)
def test_a_function_with_undeclared_noise_always_resumes(f, tmp_path):
    for seed in range(3):
        call = {"f": partial(f, random=np.random.default_rng(seed)), "x0": [1, 1], "out": tmp_path / str(seed)}
        first = es.minimize(**call, max_evaluations=40)
        for _ in range(4):
            assert plain(es.minimize(**call, max_evaluations=40)) == plain(first)


@pytest.mark.parametrize(("digits", "budget"), [(0, 60), (9, 3)], ids=["whole numbers", "short log"])
def test_another_function_is_known_from_a_poor_log(digits, budget, tmp_path):
    es.minimize(lambda x: round(bowl(x), digits), [2, 2], out=tmp_path, max_evaluations=budget)
    with pytest.raises(es.InputError, match="another function"):
        es.minimize(lambda x: round(bowl(x - 1), digits), [2, 2], out=tmp_path, max_evaluations=budget)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("paid", [150, 297, 300])
def test_a_search_that_departs_from_its_log_goes_on_from_it(name, paid, tmp_path, monkeypatch):
    f, start, options = CALLS[name]
    call = options | {"x0": start, "max_evaluations": 300, "out": tmp_path}
    # The first checkpoint is the only one, and gets the usual seed back. So the resumed search asks for other points.
    monkeypatch.setattr("es.search.loop._CHECKPOINT_SHARE", 1e-12)
    with monkeypatch.context() as elsewhere, contextlib.suppress(KeyboardInterrupt):
        elsewhere.setattr(SearchPlan, "strategy", partialmethod(SearchPlan.strategy, seed=7))
        first = es.minimize(Counted(f, paid), **call)
    state = checkpoint.decode((tmp_path / "checkpoint.safetensors").read_bytes())
    state["strategy"]["seed"] = 0
    (tmp_path / "checkpoint.safetensors").write_bytes(checkpoint.encode(state))
    earlier = lines(tmp_path / "evaluations.jsonl")
    result = es.minimize(Counted(f, 300 - paid + RECHECKED), **call)
    assert (lines(tmp_path / "evaluations.jsonl")[:paid], result.nfev) == (earlier, 300)
    if paid == 300:
        assert plain(result) == plain(first)
    if name != "noisy":
        assert result.fun <= min(one["value"] for one in earlier if max(one.get("constraints", [0])) <= 0)
    assert plain(es.minimize(Counted(f, RECHECKED), **call)) == plain(result)


def test_a_stored_search_that_stopped_too_soon_goes_on_to_the_optimum(tmp_path):
    folder = shutil.copytree(PROGRAMS.parent / "stored" / "release_0_2_0" / "search" / "tiny", tmp_path / "tiny")
    earlier = lines(folder / "evaluations.jsonl")
    f = Counted(lambda x: 1e-18 * rosen(x))
    result = es.minimize(f, [0, 0], out=folder, max_evaluations=700)
    assert result.x == pytest.approx([1, 1], abs=1e-4)
    assert len(f.points) == 700 - len(earlier) + RECHECKED
    assert not any(x.tolist() == one["x"] for x in f.points[RECHECKED:] for one in earlier)


def test_a_warm_start_takes_what_still_fits(tmp_path):
    earlier = es.minimize(loss, SPACE, out=tmp_path / "named", max_evaluations=200)
    f = Counted(loss)
    changed = SPACE | {"layers": es.Int(1, 3), "new": es.Float(0, 4)}
    es.minimize(f, changed, warm_start=tmp_path / "named", max_evaluations=7)
    assert f.points[0] == earlier.x | {"layers": 2, "new": 2.0}
    assert np.std([math.log10(point["rate"]) for point in f.points]) < 0.4

    earlier = es.minimize(rosen, [-1, -1], out=tmp_path / "vector", max_evaluations=600)
    later = es.minimize(rosen, [-1, -1], warm_start=tmp_path / "vector", max_evaluations=1, upper=[2, 0.5])
    assert later.x.tolist() == [earlier.x[0], 0.5]
    with pytest.raises(es.InputError, match="named variables"):
        es.minimize(loss, SPACE, warm_start=tmp_path / "vector")


@pytest.mark.parametrize("no_number", [None, "auto"])
def test_a_warm_start_turns_a_choice_into_a_range(tmp_path, no_number):
    es.minimize(lambda point: float(point["depth"] != 4), {"depth": es.Choice([no_number, 4])}, out=tmp_path)
    later = es.minimize(lambda point: point["depth"], {"depth": es.Int(1, 20)}, warm_start=tmp_path, max_evaluations=1)
    assert later.x == {"depth": 4}


def test_a_search_with_an_optimizer_that_a_function_makes_is_resumed(tmp_path):
    first, again = (lambda tensors: torch.optim.Adam(tensors, 0.1) for _ in range(2))  # at two addresses
    search = partial(es.minimize, rosen, np.zeros(2), method="openes", population=8)
    search(optimizer=first, max_evaluations=30, out=tmp_path)
    resumed, whole = (
        search(optimizer=again, max_evaluations=60, out=tmp_path),
        search(optimizer=first, max_evaluations=60),
    )
    assert (resumed.fun, resumed.nfev) == (whole.fun, 60)


def test_the_report_shows_searches_and_keeps_names_text(tmp_path):
    name = "<script>$x_$"
    space = SPACE | {name: es.Choice(["<b>", 1, None])}
    options = {"constraints": size, "max_evaluations": 80, "out": tmp_path / "named"}
    es.minimize(lambda point: math.nan if point[name] == 1 else loss(point), space, **options)
    es.minimize(rosen, np.zeros(2), noisy=True, max_evaluations=80, out=tmp_path / "vector")
    (tmp_path / "named" / "summary.json").unlink()
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    assert page.count("<img") == 6
    assert "<script" not in page
    assert not any(b"mathdefault" in base64.b64decode(svg) for svg in re.findall(r'base64,([^"]*)', page))
    for words in ("&lt;script&gt;", "has not ended", "standard error", "gave NaN or infinity"):
        assert words in page


@pytest.mark.parametrize("name", ["lq", "constrained"])
def test_a_stored_search_goes_on(name, tmp_path):
    f, start, options = CALLS[name]
    folder = shutil.copytree(PROGRAMS.parent / "stored" / "searches" / name, tmp_path / name)
    stored = json.loads((folder / "summary.json").read_text())
    before = contents(folder)
    assert main(["report", str(folder), "--out", str(tmp_path / "page.html")]) == 0
    assert es.minimize(f, start, warm_start=folder, max_evaluations=1, **options).fun == stored["value"]
    assert contents(folder) == before
    result = es.minimize(Counted(f, RECHECKED), start, out=folder, max_evaluations=stored["evaluations"], **options)
    assert (result.fun, result.nit) == (stored["value"], stored["generations"])
    longer = es.minimize(Counted(f, 100 + RECHECKED), start, out=folder, max_evaluations=result.nfev + 100, **options)
    assert (longer.nfev, longer.fun < result.fun) == (result.nfev + 100, True)


@pytest.mark.parametrize("kept", [30, 55, 56, 58, 60], ids="{} of 60".format)
def test_a_stored_noisy_search_ends_with_an_estimate(kept, tmp_path):
    """Its last five evaluations are the estimate."""
    folder = shutil.copytree(PROGRAMS.parent / "stored" / "searches" / "noisy", tmp_path / "noisy")
    stored, log = json.loads((folder / "summary.json").read_text()), folder / "evaluations.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:kept]))
    f = Counted(steady_noise, 60 - kept + RECHECKED)
    result = es.minimize(f, SPACE, noisy=True, out=folder, max_evaluations=60)
    assert (result.nfev, len(lines(log))) == (60, 60)
    assert result.fun == pytest.approx(steady_noise(result.x))
    assert kept <= 55 or result.x == stored["best"]


def test_ranks_share_a_search_and_all_get_its_result(openmpi, tmp_path):
    (found,) = printed(openmpi.python(3, PROGRAMS / "searching.py", tmp_path))
    alone = es.minimize(loss, SPACE, constraints=size, max_evaluations=100)
    assert [rank["result"] for rank in found["ranks"]] == [[alone.x, alone.fun, alone.nit]] * 3
    assert sum(rank["calls"] for rank in found["ranks"]) == 100
    assert len(lines(tmp_path / "evaluations.jsonl")) == 110
    longer = es.minimize(loss, SPACE, constraints=size, max_evaluations=110)
    noisy = es.minimize(rosen, [0, 0], noisy=True, max_evaluations=250)
    for rank in found["ranks"]:
        assert rank["calls"] > 20
        assert rank["reports"] == alone.nit
        assert "another search" in rank["refusal"]
        assert "must return numbers" in rank["fault"]
        assert (rank["longer"], rank["noisy"]) == (longer.fun, noisy.x.tolist())
        assert rank["lq"] == found["ranks"][0]["lq"] < 1e-8
