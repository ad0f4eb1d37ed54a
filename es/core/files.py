"""Writing files so that a crash leaves the old one or the new one, and reading text as people save it."""

from __future__ import annotations

import logging
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from es.core.errors import InputError, first_line

_JUDGED_BYTES = 2**25  # of a text, by which its encoding is known
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # It would warn of an empty file.


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def partial_of(path: Path) -> Path:
    """Where `path` is while it is being written."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a place to write the new file. It becomes `path` once it is whole and on disk."""
    partial = partial_of(path)
    partial.unlink(missing_ok=True)
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # the rename is only safe once the folder is on disk too
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def checksum(path: Path, size: int | None = None) -> int:
    """The CRC-32 of a file, or of its first `size` bytes."""
    crc, size = 0, path.stat().st_size if size is None else size
    with path.open("rb") as file:
        while block := file.read(min(2**22, size - file.tell())):
            crc = zlib.crc32(block, crc)
    return crc


def first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def _check_size(path: Path, limit: int) -> None:
    if path.stat().st_size > limit:
        raise InputError(f"{path} has {path.stat().st_size:,} bytes, over the limit of {limit:,}")


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        _check_size(path, limit)
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


@contextmanager
def read_as(
    path: Path, form: str, faults: tuple[type[Exception], ...], advice: Mapping[str, str] | None = None
) -> Iterator[None]:
    """Within it, a library's `faults` become our error. `advice` is by a word that the library's message may have."""
    try:
        yield
    except InputError:
        raise
    except faults as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        fitting = [words for word, words in (advice or {}).items() if word in cause]
        raise InputError(". ".join([f"cannot read {path} as {form}: {cause}", *fitting])) from None


def check_out(out: Path, suffixes: Sequence[str], overwrite: bool, source: Path | None = None) -> None:
    """Refuse a command's --out file before any work is done. `source` is a file that the command reads."""
    if out.suffix.lower() not in suffixes:
        raise InputError(f"--out must end in {', '.join(suffixes[:-1])} or {suffixes[-1]}, not {out.name!r}")
    if source is not None and out.exists() and out.samefile(source):
        raise InputError(f"{out} is the input: choose another --out")
    if os.path.lexists(out) and not overwrite:
        raise InputError(f"{out} exists: add --overwrite, or choose another --out")


def toml_bytes(table: dict[str, Any]) -> bytes:
    import tomli_w  # Imported late, so that `make gpu` runs on a machine without it.

    return tomli_w.dumps(table).encode()


def read_text(path: Path, limit: int, encoding: str | None = None) -> str:
    with open_text(path, encoding) as file:
        _check_size(path, limit)
        return file.read()


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Past any byte order mark, and with every kind of line end as a newline."""
    try:
        with path.open(encoding=encoding or _encoding_of(path)) as file:
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise InputError(f"cannot read {path} ({error}): save it as UTF-8, or name its --encoding") from None


def _encoding_of(path: Path) -> str | None:
    from bs4 import UnicodeDammit

    with path.open("rb") as file:
        start = [file.read(_JUDGED_BYTES)]
        while not file.peek(1)[:1].isascii():  # so that no character is cut in two
            start.append(file.read(4))
    return UnicodeDammit(b"".join(start), user_encodings=["utf-8", "windows-1252"]).original_encoding
