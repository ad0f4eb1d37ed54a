"""A sheet's rows as columns, in about four bytes a cell."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from es.core.errors import InputError
from es.data.tables import cells
from es.data.tables.columns import NUMBER, Column
from es.data.tables.sheets import Sheet

_SAMPLED = 200  # cells
_FLOAT32_SPREADS = 100  # Numbers that lie further from 0 than so many times their spread need float64.


class _Typing(NamedTuple):
    """How a column's cells become numbers."""

    type: pa.DataType
    mark: str | None = None  # the decimal one

    def __call__(self, found: pa.Array) -> pa.Array | None:
        """None if a cell does not fit, or is a code with a leading zero."""
        if self.mark is not None:
            values = cells.numbers(found, self.mark)
            return None if (np.abs(values) > cells.LARGEST).any() else pa.array(values).cast(self.type, safe=False)
        try:
            whole = found.cast(self.type)
        except pa.ArrowInvalid:
            return None
        is_text = found.type == pa.string()
        return None if is_text and pc.starts_with(found, "0").true_count > pc.equal(whole, 0).true_count else whole


def _typing(sheet: Sheet, place: int, first: pa.Array, decimal: str | None, exact: bool) -> _Typing | None:
    """By a column's `first` cells, if they leave no doubt that it holds numbers."""
    for whole in _Typing(pa.int32()), _Typing(pa.int64()):
        if not pa.types.is_floating(first.type) and whole(first) is not None:
            return whole
    some = first[:: 1 + len(first) // _SAMPLED]
    column = Column(sheet, place, [some], np.arange(len(some)), None)
    mark = column.shown() if column.kind == NUMBER and len(column.sample) > cells.FEW else None
    if mark is None or decimal not in (None, mark) or (values := _Typing(pa.float64(), mark)(first)) is None:
        return None
    low, middle, high = np.nanquantile(values, [0.25, 0.5, 0.75])
    fits_float32 = max(abs(middle), 1 / cells.LARGEST) < _FLOAT32_SPREADS * (high - low)
    return _Typing(pa.float32() if fits_float32 and not exact else pa.float64(), mark)


def columns_of(
    sheet: Sheet,
    typable: Collection[int],
    decimal: str | None,
    label: int | None = None,
    missing: Sequence[str] = (),
    exact: bool = False,
) -> tuple[list[Column], int]:
    """Without empty rows, repeats of the header, and rows whose `label` is empty or `missing`, which are counted.

    The `typable` columns become numbers as they are read. If a later cell does not fit, the sheet is read again with
    that column as text. Unless they must be `exact`, fractions may be rounded to float32.
    """
    parts: list[list[pa.Array]] = [[] for _ in sheet.names]
    typings: dict[int, _Typing | None] = {}
    misfits, masks, unlabelled = set(), [], 0
    for block in sheet.blocks():
        is_row = ~_are_rows_of(block, [""] * len(block)) & ~_are_rows_of(block, sheet.names)
        kept = is_row if label is None else is_row & cells.where(cells.text_of(block[label], missing).is_valid())
        masks.append(kept)
        unlabelled += int(is_row.sum() - kept.sum())
        for place, found in enumerate(block if kept.any() else []):
            found = found if kept.all() else found.filter(kept)
            if place in typable and place not in typings:
                typings[place] = _typing(sheet, place, found, decimal, exact)
            if typing := typings.get(place):
                found = typing(found)
            if found is None:
                misfits.add(place)
            else:
                parts[place].append(found.dictionary_encode() if found.type == pa.string() else found)
    if misfits:
        del parts
        return columns_of(sheet, set(typable) - misfits, decimal, label, missing, exact)
    if not any(parts):
        raise InputError(f"{sheet.path} has no rows" + " with a label" * bool(unlabelled))
    pa.default_memory_pool().release_unused()
    rows = sheet.first_row + np.flatnonzero(np.concatenate(masks))
    marks = {place: typing.mark for place, typing in typings.items() if typing}
    return [Column(sheet, place, own, rows, marks.get(place)) for place, own in enumerate(parts)], unlabelled


def _are_rows_of(block: list[pa.Array], texts: list[str]) -> np.ndarray:
    found = np.ones(len(block[0]), bool)
    for column, text in zip(block, texts, strict=True):
        found[found] = cells.where(pc.equal(cells.text_of(column.filter(found)).fill_null(""), text))
        if not found.any():
            break
    return found
