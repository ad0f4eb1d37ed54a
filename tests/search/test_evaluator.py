"""`Evaluator`, and losses that give named values."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import vector_to_parameters

import es
from tests.processes import PROGRAMS, printed


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))


X = torch.randn(32, 3, generator=torch.Generator().manual_seed(1))


def named(model, x):
    output = model(x)[:, 0]
    return {"error": (output - x.sum(1)).square(), "energy": output.abs().mean()}


def unbatchable(model, x):
    return {name: value.mean().item() for name, value in named(model, x).items()}


@torch.no_grad()
def one_by_one(model, loss, vectors, batch):
    model, found = copy.deepcopy(model), []
    for vector in vectors:
        vector_to_parameters(vector, model.parameters())
        found.append(loss(model, batch))
    return {name: torch.stack([torch.as_tensor(one[name]).mean() for one in found]) for name in found[0]}


@pytest.mark.parametrize(("loss", "options"), [(named, {}), (named, {"chunk_size": 3}), (unbatchable, {})])
def test_scores_are_those_of_each_candidate_alone(loss, options, caplog):
    evaluator = es.Evaluator(model := network(), loss, **options)
    before = evaluator.vector()
    for count in (1, 40, 7, 40):
        vectors = torch.randn(count, evaluator.size)
        torch.testing.assert_close(evaluator(vectors, X), one_by_one(model, loss, vectors, X))
    assert torch.equal(evaluator.vector(), before)
    assert ("slow path" in caplog.text) == (loss is unbatchable)


def test_one_candidate_at_first_does_not_make_later_calls_slow():
    calls = []
    evaluator = es.Evaluator(network(), lambda model, x: calls.append(1) or model(x))
    evaluator(torch.zeros(1, evaluator.size), X)
    evaluator(torch.zeros(400, evaluator.size), X)
    assert len(calls) < 40


def test_one_number_gives_one_array_of_the_kind_that_came_in():
    evaluator = es.Evaluator(model := network(), lambda model, x: named(model, x)["error"])
    vectors = np.random.default_rng(0).normal(size=(4, evaluator.size))
    scores = evaluator(vectors, X)
    assert isinstance(scores, np.ndarray)
    evaluator.load(vectors[2])
    assert scores[2] == pytest.approx(named(model, X)["error"].mean().item(), rel=1e-5)


def test_neither_statistics_nor_a_padding_row_come_between_a_candidate_and_its_score():
    model = nn.Sequential(nn.Embedding(4, 3, padding_idx=0), nn.BatchNorm1d(3), nn.Linear(3, 1))
    evaluator = es.Evaluator(model, loss := lambda model, ids: {"size": model(ids).square()})
    vectors, ids = torch.randn(6, evaluator.size), torch.tensor([0, 1, 2, 0])
    torch.testing.assert_close(evaluator(vectors, ids), one_by_one(model, loss, vectors, ids))
    assert model[1].num_batches_tracked == 0


def test_candidates_share_the_random_numbers_of_a_call_and_each_call_has_new_ones():
    evaluator = es.Evaluator(network(), lambda model, _: model(torch.randn(4, 3)))
    first, second = (evaluator(evaluator.vector().repeat(3, 1)) for _ in range(2))
    assert first.tolist() == pytest.approx([first[0].item()] * 3)
    assert first[0] != second[0]


@pytest.mark.parametrize("vectors", [torch.zeros(26), torch.zeros(2, 25), torch.zeros(0, 26), [[1, 2], [3]], "text"])
def test_wrong_candidates_are_refused(vectors):
    with pytest.raises(es.InputError, match=r"shape \[candidates, 26\]"):
        es.Evaluator(network(), named)(vectors, X)


def test_other_wrong_input_is_refused():
    with pytest.raises(es.InputError, match="centre is about a strategy's update"):
        es.Evaluator(network(), named, centre=True)
    evaluator = es.Evaluator(network(), lambda model, name: {name: model(X)})
    evaluator(torch.zeros(2, 26), "a")
    with pytest.raises(es.InputError, match="always return the same names"):
        evaluator(torch.zeros(2, 26), "b")
    with pytest.raises(es.InputError, match="for 'note', the loss must return a number"):
        es.Evaluator(network(), lambda model, x: {"loss": model(x), "note": "text"})(torch.zeros(2, 26), X)


FORMS = {
    "batched": (es.OpenES, {}, {}),
    "centred": (es.OpenES, {}, {"centre": True}),
    "diagnosed": (es.OpenES, {}, {"diagnose": True}),
    "raced": (es.CompactGA, {"confidence": 0.9, "bits": 4}, {}),
    "probed": (es.ActivityES, {}, {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_trainer_reports_further_values_and_trains_as_it_would_without_them(form):
    kind, own, options = FORMS[form]

    def last(model, x):
        return {"three": 3, "loss": named(model, x)["error"]}

    losses = last, lambda model, x: named(model, x)["error"]
    trainers = [es.Trainer(kind(network(), **own), loss, **options) for loss in losses]
    for _ in range(2):
        with_names, without = (trainer.step(X) for trainer in trainers)
    assert (with_names.measures, without.measures) == ({"three": 3}, {})
    assert with_names.loss == pytest.approx(without.loss)
    torch.testing.assert_close(*(trainer.strategy.mean for trainer in trainers))


def test_a_search_of_a_vector_reports_them_too():
    trainer = es.Trainer(es.CMAES([5.0, 5.0], sigma=0.01), lambda x, _: {"size": x @ x, "first": x[0]})
    assert trainer.step().measures == {"first": pytest.approx(5, abs=0.05)}


def test_a_run_logs_them_and_resumes(tmp_path):
    for steps in (2, 3):
        es.fit(network(), named, X, validation=X, steps=steps, out=tmp_path, progress="none")
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [row["measures"]["energy"] > 0 for row in rows if "loss" in row] == [True] * 3


def test_ranks_share_candidates_and_evotorchs_searchers_stay_alike(openmpi):
    (found,) = printed(openmpi.python(2, PROGRAMS / "lending.py"))
    first, second = found["ranks"]
    assert first["scores"] == second["scores"] == found["alone"]
    assert first["searchers"] == second["searchers"]
    assert all(after < before for before, after in first["searchers"].values())
    assert all("the candidates differ between workers 0 and 1" in rank["refusal"] for rank in found["ranks"])
