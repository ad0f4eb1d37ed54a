"""All that travels, as MessagePack in WebSocket messages. Decoding checks every type and limit, and runs nothing."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from es.core.protocols import Share

VERSION = 2
TO_HOST_BYTES, TO_VOLUNTEER_BYTES = 2**20, 2**24  # the largest message
MOST_JOBS = 1024  # in a lease
LONGEST_PAUSE = 4.0  # seconds between a volunteer's tries to dial
ENDED, REFUSED = 4000, 4001  # the closing codes after which a volunteer does not dial again

Count = Annotated[int, Meta(ge=0, le=2**53)]
Positive = Annotated[int, Meta(ge=1, le=2**53)]


class Hello(Struct, tag=True):
    version: int
    key: Annotated[bytes, Meta(min_length=16, max_length=16)]  # random, and the same when it dials again
    name: Annotated[str, Meta(min_length=1, max_length=64)]


class Task(Struct):
    settings: dict[str, Any]
    data_checksum: int | None


class Welcome(Struct, tag=True):
    terms: dict[str, Any]  # of `Replica.terms`
    task: Task | None  # what `es join` builds its model from. A script brings its own.


class Begin(Struct, tag=True):
    """The volunteer has built its model."""

    generation: Count | None  # None if it needs the host's state
    machine: Annotated[str, Meta(max_length=512)]  # what decides the bits of its arithmetic


class StatePart(Struct, tag=True):
    """A piece of a checkpoint."""

    data: bytes
    is_last: bool


class Entry(Struct, tag=True):
    line: bytes  # of the journal


class Ready(Struct, tag=True):
    taken: Count  # the states and entries that it has taken in on this connection


class Lease(Struct, tag=True):
    generation: Count
    jobs: Annotated[list[Count], Meta(max_length=MOST_JOBS)]
    batch: int  # its checksum
    controls: dict[str, float]
    plan: tuple[Positive, bool, Count, bool]
    graphs: list[str]


class Found(Struct, array_like=True):
    """One job's results, little-endian."""

    numbers: bytes
    observed: bytes

    @classmethod
    def of(cls, share: Share) -> Found:
        numbers = share.numbers.astype(share.numbers.dtype.newbyteorder("<"))
        return cls(numbers.tobytes(), b"" if share.observed is None else share.observed.astype("<i8").tobytes())


class Result(Struct, tag=True):
    """The answer to the one lease that a volunteer can hold."""

    checksum: int  # of its weights
    sample: Annotated[list[float], Meta(max_length=64)]  # of its weights
    seconds: Annotated[float, Meta(ge=0, le=1e9)]  # that the jobs took
    found: Annotated[list[Found | None], Meta(max_length=MOST_JOBS)]  # None leaves a job to the host


ToHost = Hello | Begin | Ready | Result
ToVolunteer = Welcome | StatePart | Entry | Lease
encode = msgspec.msgpack.encode
_AT_HOST = msgspec.msgpack.Decoder(ToHost)
_AT_VOLUNTEER = msgspec.msgpack.Decoder(ToVolunteer)


class Malformed(Exception):
    pass


def _decoded(decoder: msgspec.msgpack.Decoder[Any], data: bytes | str) -> Any:
    try:
        return decoder.decode(data)  # type: ignore[arg-type]
    except (msgspec.DecodeError, TypeError, ValueError, RecursionError) as error:
        raise Malformed(as_text(str(error))) from None


def at_host(data: bytes | str) -> ToHost:
    return _decoded(_AT_HOST, data)


def at_volunteer(data: bytes | str) -> ToVolunteer:
    return _decoded(_AT_VOLUNTEER, data)


def as_text(words: str) -> str:
    """The other side's words, with nothing left in them that a terminal would act on."""
    return "".join(letter if letter.isprintable() else "?" for letter in words[:200])
