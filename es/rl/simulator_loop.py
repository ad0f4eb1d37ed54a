"""A `Rollout` with `compile=True`: one time step is recorded, and repeated on ever fewer members."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import _pop_mode_temporarily
from torch.utils import _python_dispatch

from es.core.batches import copy_of, tensors_in
from es.core.errors import first_line
from es.core.members import repeating_with
from es.core.noise.philox import Key, Stream
from es.core.observations import running_sums
from es.core.population import Candidates, Population
from es.core.scopes import seeded
from es.evaluation.calls import Caller, Calls, Reduce, outcome
from es.evaluation.compile import compiler
from es.evaluation.compile.guards import PartialWatch, ValueWatch
from es.evaluation.compile.recorder import Recorder, form_of
from es.evaluation.compile.rowwise import NARROW, RECORDED, compile_for_any_rows, repeated
from es.evaluation.plain import mostly_agree
from es.evaluation.vmap.backend import VmapBackend
from es.evaluation.vmap.batched import batched_losses
from es.evaluation.vmap.chunk import Unbatchable, outside_vmap
from es.rl.simulators import OPENING, Rows, map_tensors

_SMALL = 1024  # weights. Such a policy is quickest as a whole copy for each member.
_STEPS_BETWEEN_LOOKS = 32  # at which members have ended
_FEWEST = {"cpu": 32, "cuda": 8192}  # members. Fewer are stepped no sooner.
_CHANGES_MORE = "a time step changes something besides its state, such as an attribute or a generator"


class CompiledRollouts(VmapBackend):
    _step: _Step | None = None
    _is_checked = _has_given_up = writes_nothing = False

    def begin(self, population: Population, batch: Any, chunk_size: int) -> None:
        """Once, compare a chunk's opening with the uncompiled one."""
        if self._is_checked:
            return
        with self.caller.isolated(population) as calls:
            arguments = calls, population, range(chunk_size), OPENING, self.caller.mean
            fast, true = self.losses(*arguments), super().losses(*arguments)
        self._is_checked = True
        if not mostly_agree(self.caller.autocasts or self._has_halves, fast, true):
            self._give_up("its compiled step gives other returns")

    def _give_up(self, reason: str) -> None:
        self._has_given_up, self.writes_nothing = True, False
        self.caller.notify(f"the simulator runs uncompiled: {reason:.200}")

    def losses(self, calls: Calls, population: Population, span: range, batch: Any, reduce: Reduce) -> Tensor:
        play = partial(super().losses, calls, population, span, batch, reduce)
        with repeating_with(None if self._has_given_up else partial(self._repeat, population, span)):
            found = play() if self._has_given_up else outcome(play)
        if isinstance(found, Exception):
            reason, found = first_line(found), play()  # A fault of the simulator's own shows up here.
            self._give_up(reason)
        return found

    def _repeat(self, population: Population, span: range, advance: Any, policy: Any, rows: Rows, times: int) -> Any:
        caller, space = self.caller, population.space
        members: Any = population.on_buffers
        with _pop_mode_temporarily(), _python_dispatch._pop_mode_temporarily(), outside_vmap():
            if space.size <= _SMALL:
                whole = [population.members(index, span).view(len(span), -1) for index in range(len(space.tensors))]
                noise, members = [torch.cat(whole, 1)], lambda noise: Candidates(space, noise[0], 0, 0)
            else:  # A buffer may have a row for each pair.
                noise = [part.repeat_interleave(len(span) // len(part), 0) for part in population.buffers(span)]
            start = noise, rows._replace(action=None), copy_of(running_sums())
            shapes = [(part.shape[1:], part.dtype) for part in tensors_in(start)]
            forms = shapes, _functions_of(advance), caller.chunk_size, caller.autocasts
            if self._step is None or not self._step.holds(forms):
                with seeded(Key(0, Stream.LOSS), space.device):  # Whether it is recorded must not move the generators.
                    self._step, self.writes_nothing = _Step(caller, members, advance, start, forms), True
            with space.without_autocast():
                return self._step.play(start, times)


def _functions_of(advance: Any) -> list[Callable[..., Any]]:
    """Those of the user's that a time step calls."""
    return [advance.__self__.step, *advance.__self__.measures.values()]


class _Step:
    """A time step in place, on the first members of fixed tensors."""

    def __init__(self, caller: Caller, members: Callable[..., Population], advance: Any, start: Any, forms: Any):
        noise, rows, _ = start
        self._device, self._forms = caller.space.device, forms
        self._room = 32 * math.ceil(max(caller.chunk_size, *RECORDED) / 32) + 16  # so that strides fill no cache set
        noise = [self._fixed(compiler.as_input(part[:1]), caller.space.size <= _SMALL) for part in noise]
        self._rows: Rows = map_tensors(lambda part: self._fixed(part, part[0, :1].numel() <= NARROW), rows)
        self._tensors, self._sums = [*tensors_in((noise, self._rows))], running_sums()
        reads = *_functions_of(advance), caller.space.module
        self._watch, visible = ValueWatch(reads), PartialWatch(reads)
        generators = compiler.generator_states()
        records = [self._record(caller, members, advance, noise, count) for count in RECORDED]
        if compiler.generator_states() != generators or (visible.is_complete and not visible.holds()):
            raise Unbatchable(_CHANGES_MORE)

        segments = [compiler.Segment(each.needed_for(each.state, with_effects=True), ()) for each in records]
        record, growing = records[0], dict(zip(records[0].state, self._tensors, strict=False))
        self._inputs = [(growing.get(node, record.inputs[node]), node in growing) for node in segments[0].fixed]
        self._places = None if record.readings else self._where_inputs_lie()  # Python may read other numbers later.
        self._programs: dict[tuple[int, int], compiler.Program] = {}
        with caller.space.without_autocast():
            self._function = compile_for_any_rows(segments, self._inputs, caller)
            self._may_capture = self._device.type == "cuda" and not compiler.waits_for_the_gpu(self._program(2, 1))

    def _record(self, caller: Caller, members: Any, advance: Any, noise: list[Tensor], count: int) -> Recorder:
        """The step works on ordinary copies of `count` members' tensors, which the compiler never makes."""
        some = map_tensors(lambda part: part[:count], (noise, self._rows))

        def once() -> Tensor:
            noise, rows = map_tensors(partial(torch.clone, memory_format=torch.contiguous_format), some)

            def loss() -> Tensor:
                after = advance(caller.space.module, rows)._replace(action=None)
                for fixed, new in zip(tensors_in(some[1]), tensors_in(after), strict=True):
                    fixed.copy_(new)
                return rows.returns

            return batched_losses(members(noise), range(count), loss, lambda values: values)

        record = Recorder([], [*tensors_in(some), *self._sums])
        torch.clear_autocast_cache()
        record.record(once, torch.nn.Module())
        written = {memory for memory in record._outside.values() if memory.is_written}
        if record.fallback_reason or written - {node.meta["memory"] for node in record.state}:
            raise Unbatchable(record.fallback_reason or _CHANGES_MORE)
        return record

    def _fixed(self, like: Tensor, members_last: bool) -> Tensor:
        """With the members on the last axis in memory, each lane of a vector instruction serves one."""
        if members_last:
            return like.new_empty(*like.shape[1:], self._room).movedim(-1, 0).copy_(like[0])
        return like[:1].repeat_interleave(self._room, 0)

    def _where_inputs_lie(self) -> list[Any]:
        return [(tensor.data_ptr(), form_of(tensor)) for tensor, _ in self._inputs]

    def holds(self, forms: Any) -> bool:
        return forms == self._forms and self._watch.holds() and self._where_inputs_lie() == self._places

    def _program(self, count: int, times: int) -> compiler.Program:
        inputs = [tensor[:count] if grows else tensor.detach() for tensor, grows in self._inputs]
        return repeated(self._function, inputs, times)

    def play(self, start: Any, times: int) -> Rows:
        """Whenever half of the members have ended, the others move to the front."""
        self._rows.running.zero_()
        for fixed, tensor in zip([*self._tensors, *self._sums], tensors_in(start), strict=True):
            fixed[: len(tensor)].copy_(tensor)
        total, order = len(start[1].running), torch.arange(self._room, device=self._device)
        count = max(total, 2)  # Compiled code takes a symbol for at least 2.
        for taken in range(0, times, _STEPS_BETWEEN_LOOKS):
            playing = self._rows.running.any(1)
            if not (left := int(playing.count_nonzero())):
                break
            if (fewer := max(_FEWEST.get(self._device.type, count), 1 << (left - 1).bit_length())) < count:
                late = playing[fewer:].nonzero()[:, 0] + fewer
                free, count = (~playing).nonzero()[: len(late), 0], fewer
                here, there = torch.cat([late, free]), torch.cat([free, late])
                for tensor in (order, *self._tensors):
                    tensor.index_copy_(0, there, tensor[here])
            if (key := (count, min(_STEPS_BETWEEN_LOOKS, times - taken))) not in self._programs:
                program = self._program(*key)
                self._programs[key] = compiler.CudaGraph(program, self._device) if self._may_capture else program
            self._programs[key]()
        for sums, fixed in zip(running_sums(), self._sums, strict=True):
            sums.copy_(fixed)
        places = order[:total].argsort()
        returns, steps, measures = map_tensors(lambda part: part[places], list(self._rows[1:4]))
        return self._rows._replace(returns=returns, steps=steps, measures=measures)
