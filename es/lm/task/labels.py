"""What `--objective choice` chooses among."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from es.core.errors import InputError
from es.lm.prompts import checked_choices, place_of_answer
from es.lm.task.columns import folded
from es.lm.task.rows import File

MAX_LABELS = 200
_IDLE_END = re.compile(r"(?<=\d)\.0+$|(?<=\w)\.$")  # as in 1.0 and "no."


def shared_labels(files: Sequence[File]) -> list[str] | None:
    """The choices, if all rows have the same. If they do not, every row is left with its own "choices".

    A row that has none chooses among the different answers of the first file, which is the one to train on.
    """
    rows = [row for file in files for row in file.rows.values()]
    for file in files:
        file.check(_check_choices)
    bare = [row for row in rows if row.get("choices") is None]
    if bare:
        answers = _answers(files[0])
        for file in files[1:]:
            file.check(lambda row: _check_known(row, answers, files[0]))
        if len(bare) == len(rows):
            return answers
        for row in bare:
            row["choices"] = answers
    first = rows[0]["choices"]
    return list(first) if all(set(row["choices"]) == set(first) for row in rows) else None


def _answers(file: File) -> list[str]:
    answers = sorted({str(row["answer"]) for row in file.rows.values()})
    if len(answers) < 2:
        raise InputError(
            f'every answer in {file.path} is {answers[0]!r:.40}: add other answers, or "choices" to each row'
        )
    if len(answers) > MAX_LABELS:
        raise InputError(
            f"{file.path} has {len(answers):,} different answers, and over {MAX_LABELS} are hardly labels to choose "
            'from: add "choices" to each row, or use --objective likelihood'
        )
    return answers


def check_spellings(file: File) -> None:
    """Where the answers make the choices, two spellings of one would compete as two."""
    if all(row.get("choices") is not None for row in file.rows.values()):
        return
    spellings: dict[str, str] = {}

    def check(row: dict[str, Any]) -> None:
        answer = str(row["answer"])
        if (twin := spellings.setdefault(_IDLE_END.sub("", folded(answer)), answer)) != answer:
            raise InputError(
                f"the answer {answer!r:.40} looks like another spelling of {twin!r:.40}, in case, spacing or Unicode "
                'form: write them alike, or give every row its "choices" if they do differ'
            )

    file.check(check)


def _check_choices(row: dict[str, Any]) -> None:
    if not str(row["answer"]).strip():
        raise InputError("the answer is blank, so it cannot be chosen")
    if row.get("choices") is not None:
        place_of_answer(row, checked_choices(row["choices"]))


def _check_known(row: dict[str, Any], answers: list[str], train: File) -> None:
    if row.get("choices") is None and str(row["answer"]) not in answers:
        raise InputError(f"no row of {train.path} has the answer {row['answer']!r:.40}; they have {answers!r:.80}")
