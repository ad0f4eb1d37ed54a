import math

import pytest
import torch

from es.core.space.domains import Box, _folded
from es.core.space.parameters import Space


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("spread", [0.01, 1, 100])
def test_to_fold_only_the_coordinates_near_an_end_is_to_fold_all(dtype, spread):
    low = torch.tensor([-1, -math.inf, 0, -math.inf, -3], dtype=torch.float64)
    high = torch.tensor([1, 2, math.inf, math.inf, 0.501], dtype=torch.float64)
    box = Box(Space(torch.full((5,), 0.5, dtype=dtype)), low, high, torch.full_like(low, 0.3), dtype)
    x = 0.2 + spread * torch.randn(200, 5, dtype=dtype, generator=torch.Generator().manual_seed(0))
    before, expected = x.clone(), _folded(torch, x, box._low, box._high, box._margin)
    assert torch.equal(box.to_points(x), expected)
    assert torch.equal(box.to_points(x[0]), expected[0])
    assert torch.equal(x, before)
