"""The results on disk: one JSON file, and the Markdown table that is made from it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path

from es.core.files import write_atomically
from experiments.speed.runner import Result, Row

_MARK = "<!-- python -m experiments.speed writes what stands between these two lines -->"
_HEADER = "Row|Feature|Interface|Size|Seedwise|Beside|That|Ratio|Goal|Start-up|Gap"


def ratio(result: Result) -> float:
    return result["theirs"] / result["ours"]


def outcome(runs: list[Result]) -> Result:
    """A row's worst run, with the start-up of its first."""
    if unmeasured := [run for run in runs if "ours" not in run]:
        return unmeasured[0]
    return min(runs, key=ratio) | {"start_up": runs[0]["start_up"]}


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}" if number >= 1 else f"{number:#.2g}"


def _amount(value: float, unit: str) -> str:
    if unit == "bytes":
        return f"{value / 1e6:,.0f} MB"
    return f"{_figure(value)} s" if value >= 1 else f"{_figure(value * 1e3)} ms"


def line(row: Row, runs: list[Result]) -> str:
    result = outcome(runs)
    cells = [f"`{row.name}`", row.feature, row.interface, row.size]
    if "ours" in result:
        instructions = f" ({result['hardware']['instructions']})" if len(runs) > 1 else ""
        cells += [_amount(result["ours"], row.unit), result["beside"], _amount(result["theirs"], row.unit)]
        cells += [_figure(ratio(result)) + instructions, f"{row.goal:g}", f"{result['start_up']:.1f} s"]
        cells += [_figure(row.goal / ratio(result))]
    else:
        word = "failed" if "failed" in result else "skipped"
        reason = re.sub(r"[`|]", "'", result[word])
        cells += [f"**{word}**", f"`{reason}`", "", "", f"{row.goal:g}", "", ""]
    return f"| {' | '.join(cells)} |"


class Table:
    """New results are merged into the file `results`. The table replaces the one in `page`, which may have prose."""

    def __init__(self, rows: Iterable[Row], results: Path, page: Path) -> None:
        self._rows, self._results, self._page = list(rows), results, page
        stored = json.loads(results.read_text()) if results.exists() else {}
        self._runs = {row.name: stored[row.name] for row in self._rows if row.name in stored}
        results.parent.mkdir(parents=True, exist_ok=True)

    def add(self, row: Row, runs: list[Result]) -> None:
        self._runs[row.name] = runs
        lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(runs)}" for name, runs in self._runs.items())
        write_atomically(self._results, f"{{\n{lines}\n}}\n".encode())
        before, _, after = self._page.read_text().split(_MARK) if self._page.exists() else ("", "", "\n")
        write_atomically(self._page, f"{before}{_MARK}\n\n{self}\n\n{_MARK}{after}".encode())

    def _place(self, row: Row) -> tuple[int, float]:
        """Failed rows come first, then the widest gap, and skipped rows last."""
        result = outcome(self._runs[row.name])
        return (1, ratio(result) / row.goal) if "ours" in result else (0 if "failed" in result else 2, 0)

    def __str__(self) -> str:
        rows = sorted((row for row in self._rows if row.name in self._runs), key=self._place)
        found = [runs[0]["hardware"] for runs in self._runs.values() if "hardware" in runs[0]]
        machines = {f"{one['gpu'] or one['cpu']}, with torch {one['torch']}" for one in found}
        header = [f"| {_HEADER.replace('|', ' | ')} |", "|---" * len(_HEADER.split("|")) + "|"]
        caption = [f"Measured on: {'; '.join(sorted(machines))}.", ""] if machines else []
        return "\n".join([*caption, *header, *(line(row, self._runs[row.name]) for row in rows)])
