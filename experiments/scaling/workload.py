"""What the scaling experiments train."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

import es
from es.data.builtin import next_byte_loss
from es.data.models import for_text

TRANSFORMER = "transformer:width=256,depth=4"
TOKENS = 512  # a member
CHUNK = 8  # The default of the large jobs. One worker's would be 2, which is slower, and would flatter them.


def transformer(members: int) -> tuple[es.OpenES, Any, torch.Tensor, int]:
    """A strategy, its loss, a batch and the chunk size."""
    torch.manual_seed(0)
    model, context = for_text(TRANSFORMER)
    batch = torch.randint(256, (TOKENS // context, context + 1))
    return es.OpenES(model.eval(), population=members, sigma=0.003, lr=1e-5), next_byte_loss, batch, CHUNK


def trifle(members: int) -> tuple[es.OpenES, Any, Any, int]:
    """The same for a model that takes next to no time, so that all the rest shows."""
    torch.manual_seed(0)
    model, batch = torch.nn.Linear(784, 10), (torch.randn(1, 784), torch.randint(10, (1,)))
    return es.OpenES(model, population=members), lambda model, b: F.cross_entropy(model(b[0]), b[1]), batch, 64
