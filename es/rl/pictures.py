"""Learning from pictures as in Salimans et al. 2017: a convolutional policy with virtual batch norm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from es.core.errors import InputError

_LEAST_SIDE = 20  # pixels, of which the two convolutions leave one
_MOST_CHANNELS = 4  # of a picture that has them last
_EPSILON = 1e-3  # added to a variance
Statistics = list[tuple[Tensor, Tensor]]  # for each layer, the gain and the offset that normalise it


class Reference(nn.Module):
    """The reference batch of virtual batch norm (Salimans et al. 2016), which is saved with the policy."""

    def __init__(self, pictures: Tensor) -> None:
        super().__init__()
        self.pictures = nn.Buffer(pictures)


class ConvPolicy(nn.Module):
    """Pictures [episodes, *shape] to outputs, through two convolutions and a dense layer (Mnih et al. 2016).

    With a `reference`, each layer is normalised by the statistics that this batch has under the member's own weights.
    They are the policy's state, so an episode computes them once. `forward` then returns (outputs, state).

    Args:
        shape: [channels, height, width], or with up to 4 channels last.
        outputs: how many.
        brightest: the value of a white pixel.
        width: the first layer's channels. The second has twice as many, and the dense layer 16 times.
    """

    def __init__(self, shape: tuple[int, ...], outputs: int, brightest: float, width: int) -> None:
        super().__init__()
        self._brightest, self._has_channels_last = brightest, shape[-1] <= _MOST_CHANNELS
        channels, *sides = (shape[-1], *shape[:-1]) if self._has_channels_last else shape
        if len(sides) != 2 or min(sides) < _LEAST_SIDE:
            raise InputError(
                f"cnn needs pictures with channels and sides of {_LEAST_SIDE} or more, and the observations have the "
                f"shape {list(shape)}: use mlp"
            )
        rows, columns = ((side // 4 - 3) // 2 for side in sides)
        convolutions = nn.Conv2d(channels, width, 8, stride=4), nn.Conv2d(width, 2 * width, 4, stride=2)
        self.layers = nn.ModuleList([*convolutions, nn.Linear(2 * width * rows * columns, 16 * width)])
        self.out = nn.Linear(16 * width, outputs)
        self.reference: Reference | None = None
        self.norm: None = None
        self.scale: nn.Module | None = None
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)

    def normalise_by(self, pictures: Tensor) -> None:
        """Turn virtual batch norm on. It would cancel the layers' biases, so shifts that follow it replace them."""
        self.reference = Reference(pictures).eval()  # In training mode, its buffer would count as running statistics.
        shapes = [(len(layer.weight), *[1] * (layer.weight.ndim - 2)) for layer in self.layers]
        self.gains, self.shifts = (nn.ParameterList(map(fill, shapes)) for fill in (torch.ones, torch.zeros))
        for layer in self.layers:
            layer.register_parameter("bias", None)

    def forward(self, observations: Tensor, state: Statistics | None = None) -> Any:
        if self.reference is not None and state is None:
            self.body(self.reference.pictures, state := [])
        x = self.out(self.body(observations, state))
        x = x if self.scale is None else self.scale(x)
        return x if state is None else (x, state)

    def body(self, pictures: Tensor, statistics: Statistics | None = None) -> Tensor:
        """The last hidden layer. An empty list of `statistics` is filled in with those of these pictures."""
        x = (pictures.movedim(-1, 1) if self._has_channels_last else pictures).to(self.layers[0].weight.dtype)
        x = x / self._brightest
        for level, layer in enumerate(self.layers):
            x = layer(x.flatten(1) if isinstance(layer, nn.Linear) else x)
            if statistics is not None:
                if len(statistics) == level:
                    axes = [0, *range(2, x.ndim)]
                    mean = x.mean(axes, keepdim=True)
                    gain = self.gains[level] * ((x - mean).square().mean(axes, keepdim=True) + _EPSILON).rsqrt()
                    statistics.append((gain, self.shifts[level] - gain * mean))
                gain, offset = statistics[level]
                x = torch.addcmul(offset, x, gain)
            x = x.relu_()
        return x
