"""What a batch is, and which of its parts have a row an example."""

import copy
from collections import OrderedDict, UserDict, deque, namedtuple
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import backprop_baseline
import es
from es.core.batches import copy_of, element_count, fingerprint, row_count, rows_of, tensors_in, to_device
from tests.support import classification, mlp, same

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Record:
    x: object
    y: object


class Couple(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


class Row(list):
    pass


class ReadOnly(Mapping):
    def __init__(self, x, y):
        self.held = {"x": x, "y": y}

    def __getitem__(self, key):
        return self.held[key]

    def __iter__(self):
        return iter(self.held)

    def __len__(self):
        return len(self.held)


class Writable(ReadOnly, MutableMapping):
    def __setitem__(self, key, value):
        self.held[key] = value

    def __delitem__(self, key):
        del self.held[key]


class Plain:
    def __init__(self, x, y):
        self.x = x
        self.y = y


CONTAINERS = {
    **{kind.__name__: kind for kind in (Pair, Record, Couple, ReadOnly, Writable)},
    **{kind.__name__: lambda x, y, kind=kind: kind([x, y]) for kind in (tuple, list, Row, deque)},
    **{
        kind.__name__: lambda x, y, kind=kind: kind({"x": x, "y": y})
        for kind in (dict, OrderedDict, UserDict, MappingProxyType)
    },
    "namespace": lambda x, y: SimpleNamespace(x=x, y=y),
}


@pytest.mark.parametrize("rows", [2, 8])
@pytest.mark.parametrize("name", CONTAINERS)
def test_all_functions_see_the_same_tensors_in_a_container_and_leave_it_as_it_was(name, rows):
    x, y = classification(rows=rows)
    batch = CONTAINERS[name](x, y)
    assert (row_count(batch), element_count(batch)) == (rows, 7 * rows)
    copied = copy_of(batch)
    assert (type(copied), fingerprint(copied)) == (type(batch), fingerprint(batch))
    next(tensors_in(copied)).zero_()
    assert fingerprint(copied) != fingerprint(batch)
    assert fingerprint(rows_of(batch, slice(1, 2), rows)) == fingerprint(CONTAINERS[name](x[1:2], y[1:2]))
    assert [tensor.is_meta for tensor in tensors_in(to_device(batch, torch.device("meta")))] == [True, True]
    assert list(map(id, tensors_in(batch))) == [id(x), id(y)]


def test_fingerprints_and_element_counts_are_those_that_run_folders_hold():
    x = torch.arange(6).view(3, 2)
    batch = {"b": Pair(x, [1.5, None, "a"]), 3: Record(np.ones(2), {2, 1}), "a": SimpleNamespace(z=range(2), k=b"k")}
    batch["c"] = (Plain(x, "unseen"), ReadOnly(x, 1), Row([x]), np.array(["a", 1], dtype=object))
    assert (fingerprint(batch), element_count(batch)) == (1659583416, 28)


X, Y = classification(rows=64)


@pytest.mark.parametrize(
    "batch",
    [
        {"class_weights": torch.ones(4), "x": X, "y": Y},
        {"class_weights": torch.ones(1000), "x": X},
        {"class_weights": np.ones(4), "x": X[:, 0].numpy()},
        {"mean": torch.ones(6), "deviation": torch.ones(6), "x": X},
        {"table": torch.ones(100, 16), "x": X, "y": Y},
        {"table": torch.ones(100, 16), "x": X, "y": Y.tolist()},
        {"boxes": [torch.ones(3, 4)] * 64, "x": X},
        {"class_weights": torch.ones(4), "pair": (X, Y)},
        (torch.ones(4), X, Y),
        (X, torch.ones(100, 16), torch.ones(100, 16)),
    ],
)
def test_the_examples_are_told_from_what_they_share(batch):
    assert row_count(batch) == 64


def test_lists_with_an_item_an_example_are_cut_and_others_are_not():
    boxes = [torch.ones(length, 4) for length in (1, 4, 2, 3)]
    batch = {"x": X[:4], "names": tuple("abcd"), "boxes": boxes, "views": [X[:4]] * 4, "size": [8, 8]}
    expected = {"x": X[2:4], "names": ("c", "d"), "boxes": boxes[2:], "views": [X[2:4]] * 4, "size": [8, 8]}
    assert fingerprint(rows_of(batch, slice(2, 4), 4)) == fingerprint(expected)


def test_the_rows_that_are_counted_in_any_object_are_cut():
    batch = Plain(X, Y)
    assert fingerprint(rows_of(batch, slice(8), row_count(batch))) == fingerprint(Plain(X[:8], Y[:8]))
    assert batch.x is X


TRAINERS = {
    "centre": lambda model, loss: es.Trainer(es.OpenES(model, population=8), loss, centre=True),
    "racing": lambda model, loss: es.Trainer(es.CompactGA(model, population=8, confidence=0.9), loss),
    "activity": lambda model, loss: es.Trainer(es.ActivityES(model), loss),
    "baseline": lambda model, loss: backprop_baseline.Trainer(model, loss, microbatches=2),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_class_weights_in_a_batch_train_as_they_do_outside_it(name):
    weights = torch.tensor([1.0, 2.0, 0.5, 3.0])

    def loss(model, batch):
        each = F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")
        return each * batch.get("class_weights", weights)[batch["y"]]

    start = mlp()
    inside, outside = (copy.deepcopy(start) for _ in range(2))
    TRAINERS[name](inside, loss).step({"class_weights": weights, "x": X, "y": Y})
    TRAINERS[name](outside, loss).step({"x": X, "y": Y})
    assert same(inside, outside)
    assert not same(inside, start)
