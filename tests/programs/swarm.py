"""What a host and its volunteers share. As a script it is a volunteer: INVITATION METHOD CONDUCT."""

import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import es


def strategy(method, seed=0):
    torch.manual_seed(seed)
    layers = [es.ObservationNorm(6), nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3)]
    layers[-1].bias.requires_grad_(False)
    return getattr(es, method)(nn.Sequential(*layers), population=16)


def batch(generation):
    x = torch.randn(8, 6, generator=torch.Generator().manual_seed(generation))
    return x, x[:, :3].argmax(1)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


if __name__ == "__main__":
    invitation, method, conduct = sys.argv[1:]
    own = strategy(method, seed=conduct == "unseeded")

    def conducted(model, batch):
        """Most behave until the test makes a file beside the invitation."""
        has_turned = Path(invitation).with_name("cheat").exists()
        if has_turned and conduct == "sleeps":
            time.sleep(600)
        if has_turned and conduct == "dies":
            sys.exit(3)
        if conduct == "lies" or (has_turned and conduct == "turns"):
            return loss(model, batch) * (1.01 if conduct == "lies" else 1e9)
        if has_turned and conduct == "cheats":
            return 2 - loss(model, batch)
        return loss(model, batch)

    batches = (lambda generation: batch(generation + 1)) if conduct == "other data" else batch
    es.volunteer(invitation, own, conducted, batches, name=conduct)
    print(es.core.batches.fingerprint(own.space.module.state_dict()))
