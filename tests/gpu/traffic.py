"""Counting how often the host waits for a CUDA device, real or pretend, and how often it uploads."""

import sys
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch

WAIT = "called a synchronizing CUDA operation"  # torch's warning in its sync debug mode
_counting = []


@dataclass
class Traffic:
    """Counts by source line. Only the pretend device tells of its uploads."""

    waits: Counter = field(default_factory=Counter)
    uploads: Counter = field(default_factory=Counter)

    def __sub__(self, other):
        return Traffic(self.waits - other.waits, self.uploads - other.uploads)

    def check(self, waits, uploads):
        """Fails, and names the lines, if there were more."""
        assert self.waits.total() <= waits, f"over {waits} waits: {self.waits}"
        assert self.uploads.total() <= uploads, f"over {uploads} uploads: {self.uploads}"


def _source_line():
    """The line that has called torch. What a mode then does with the call is put down to that line."""
    for frame, line in reversed(list(traceback.walk_stack(sys._getframe()))):
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name.startswith("__torch_"):
            break
        if not module.startswith(("torch.", "warnings", __name__)):
            found = f"{module}:{line}"
    return found


def note_upload():
    for traffic in _counting:
        traffic.uploads[_source_line()] += 1


@contextmanager
def counting():
    """Yields the `Traffic` within it."""
    traffic, synchronize = Traffic(), torch.cuda.synchronize

    def note_wait(message, *_):
        if WAIT in str(message):
            traffic.waits[_source_line()] += 1

    def counted_synchronize(device=None):  # of which the debug mode does not warn
        note_wait(WAIT)
        synchronize(device)

    with warnings.catch_warnings(action="always"), mock.patch.object(torch.cuda, "synchronize", counted_synchronize):
        warnings.showwarning = note_wait
        torch.cuda.set_sync_debug_mode("warn")
        _counting.append(traffic)
        try:
            yield traffic
        finally:
            _counting.pop()
            torch.cuda.set_sync_debug_mode("default")


def traffic_of(function, *args):
    with counting() as traffic:
        function(*args)
    return traffic
