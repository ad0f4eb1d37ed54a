"""From `comm=` to a transport."""

from __future__ import annotations

from typing import Any

from es.core.errors import InputError
from es.core.protocols import Transport
from es.distributed.local import LocalTransport
from es.distributed.mpi.transport import MpiTransport

TRANSPORTS: list[type[Transport]] = [MpiTransport, LocalTransport]  # The first that knows `comm` is taken.


def join(comm: Any = None) -> Transport:
    """`comm` is an mpi4py communicator, "local", or None for the world if there is a launcher."""
    if isinstance(comm, Transport):
        return comm
    for kind in TRANSPORTS:
        if (transport := kind.open(comm)) is not None:
            return transport
    raise InputError(f'comm must be an mpi4py intracommunicator, an es.Swarm, "local" or None, not {comm!r}')
