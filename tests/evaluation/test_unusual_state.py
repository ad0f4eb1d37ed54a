"""Modules, weights and losses of unusual kinds, which the quick ways of saving, writing and batching must allow for."""

import copy
import gc
import weakref

import pytest
import torch

import es
from es.core.errors import TrainingError
from es.evaluation import onednn
from es.evaluation.vmap import batched
from es.evaluation.vmap.chunk import Chunk
from tests.support import mlp, same

X = torch.linspace(-1, 1, 24).view(4, 6)


def loss(model, x):
    return model(x).square().mean()


def trainer_of(model, loss):
    return es.Trainer(es.OpenES(model, population=8), loss)


def test_a_copy_of_a_trainer_goes_on_as_the_original_does():
    trainer = trainer_of(mlp(), loss)
    trainer.step(X)
    twin = copy.deepcopy(trainer)
    for each in (trainer, twin):
        each.step(X)
    assert same(twin.strategy.space.named(), trainer.strategy.space.named())


@pytest.mark.parametrize("loss", [loss, lambda model, x: loss(model, x).item()], ids=["batched", "plain"])
def test_a_model_that_was_made_in_inference_mode_is_trained(loss):
    usual = mlp()
    with torch.inference_mode():
        model = mlp()
        model.load_state_dict(usual.state_dict())
    for each in (usual, model):
        trainer = trainer_of(each, loss)
        trainer.step(X)
        trainer.load_state_dict(trainer.state_dict())
    assert same(model.state_dict(), usual.state_dict())


def test_a_loss_that_wraps_an_error_of_vmap_in_ours_falls_back():
    def wrapping(model, x):
        try:
            return loss(model, x).item()
        except RuntimeError as error:
            raise TrainingError("as a reward's error is wrapped") from error

    assert trainer_of(mlp(), wrapping).prepare(X) == 1


def test_a_dict_whose_values_are_a_list_is_restored():
    class Counts(dict):
        def values(self):
            return list(super().values())

    def counting(model, x):
        model.counts["calls"] += 1
        return loss(model, x)

    model = mlp()
    model.counts = Counts(calls=0)
    trainer_of(model, counting).step(X)
    assert model.counts == {"calls": 0}


def test_a_weight_with_gaps_is_not_given_to_onednn(monkeypatch):
    """It would take a plain loop, which is a thousand times slower."""
    monkeypatch.setattr(onednn, "_FEWEST_ROWS", 1)
    x, packed = torch.zeros(256, 256), torch.zeros(256, 512)
    assert onednn.pays(x, x.T) == onednn.pays(x, x)
    assert not onednn.pays(x, packed[:, :256])
    assert not onednn.pays(x, packed[:, :256].T)


def test_a_loss_that_runs_one_of_two_like_layers_in_inference_mode_is_batched():
    def partly(model, x):
        with torch.inference_mode():
            hidden = model[0](x)
        return model[1](hidden).square().mean()

    model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Linear(6, 6))
    assert trainer_of(model, partly).prepare(X) > 1


def test_a_chunks_noise_is_freed_without_the_garbage_collector(monkeypatch):
    made = weakref.WeakSet()
    monkeypatch.setattr(batched, "Chunk", lambda *given: made.add(chunk := Chunk(*given)) or chunk)
    trainer = trainer_of(mlp(), loss)
    gc.disable()
    try:
        trainer.step(X)
        assert not made
    finally:
        gc.enable()
