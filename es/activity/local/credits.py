"""The credit that each tensor of the clean pass has gathered: an estimate of the loss's gradient there."""

from __future__ import annotations

import torch
from torch import Tensor

from es.activity.tape import Node, Operand
from es.core.space.parameters import working_dtype


class Credits:
    """Credit is laid out as the tensors' own memory is. So a view's credit is the same view of its memory's."""

    def __init__(self) -> None:
        self._memories: dict[int, Tensor] = {}

    def add(self, operand: Operand, credit: Tensor, weight: float = 1.0) -> None:
        """`credit` has the operand's shape, and is left as it is."""
        tensor = operand.tensor
        repeated = [axis for axis, stride in enumerate(tensor.stride()) if stride == 0 and tensor.shape[axis] > 1]
        if repeated:
            credit = credit.sum(repeated, keepdim=True)
        is_new = operand.memory not in self._memories and credit.device == tensor.device
        is_all = is_new and credit.numel() == _size(tensor)
        if is_all:
            self._memories[operand.memory] = credit.new_empty(credit.numel(), dtype=working_dtype(tensor.dtype))
        place = self._memory(operand).as_strided(credit.shape, tensor.stride(), tensor.storage_offset())
        if is_all:
            torch.mul(credit, weight, out=place)
        else:
            place.add_(credit.to(place.device), alpha=weight)

    def of(self, operand: Operand) -> Tensor:
        tensor = operand.tensor
        return self._memory(operand).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def take(self, node: Node) -> Tensor:
        """The credit of a call's output. What the memory held before the call has no share in it."""
        output = node.outputs[0]
        credit = self.of(output)
        if not node.writes:
            del self._memories[output.memory]
            return credit
        taken = credit.clone()
        credit.zero_()
        return taken

    def _memory(self, operand: Operand) -> Tensor:
        if operand.memory not in self._memories:
            tensor = operand.tensor
            self._memories[operand.memory] = tensor.new_zeros(_size(tensor), dtype=working_dtype(tensor.dtype))
        return self._memories[operand.memory]


def _size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize
