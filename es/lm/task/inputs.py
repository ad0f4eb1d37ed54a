"""The rows of a fine-tune: which are held out, and the labels that `--objective choice` chooses among."""

from __future__ import annotations

import hashlib
import json
import re
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from es.core import stages
from es.core.errors import InputError
from es.core.noise.philox import Key, Stream
from es.lm.prompts import Row, checked_choices, place_of_answer
from es.lm.settings import PromptSettings, with_newlines
from es.lm.task.arithmetic import final_number
from es.lm.task.rows import PromptFile, check_reply, parse

Rows = list[dict[str, Any]]
_MIN_PROMPTS, _MAX_VALIDATION, _MAX_TEST = 10, 100, 500
_MAX_LABELS = 200
_IDLE_END = re.compile(r"(?<=\d)\.0+$|(?<=\w)\.$")  # as in 1.0 and "no."
_SHUFFLE = Key(0, Stream.DATA, parameter=1)


@dataclass(frozen=True)
class PromptData:
    files: list[PromptFile]  # the task's, and then that of --test
    splits: dict[str, Rows]
    labels: list[str] | None  # for --objective choice, if all rows have the same choices
    checksum: int

    @property
    def about(self) -> str:
        about = "prompts: " + ", ".join(f"{len(part):,} {split}" for split, part in self.splits.items())
        dropped = sum(len(file.rows) for file in self.files) - sum(map(len, self.splits.values()))
        return about + (f", and {dropped:,} left out because the test has them" if dropped else "")


def read_data(settings: PromptSettings) -> PromptData:
    rewards, is_choice = settings.reward, settings.objective == "choice"
    needs_answer = settings.objective != "reward" or "exact" in rewards or "number" in rewards
    template = settings.prompt_template and with_newlines(settings.prompt_template)
    files = []
    checksum = 0
    for path in map(Path, filter(None, [settings.task, settings.test])):
        written = parse(path, settings.encoding)
        if needs_answer and settings.splits_by_content:
            written.check(partial(check_reply, imitated=settings.objective == "likelihood"))
        checksum = zlib.crc32(json.dumps(list(written.rows.values()), sort_keys=True).encode(), checksum)
        files.append(written.completed(needs_answer, template))
    train, *others = (list(file.rows.values()) for file in files)
    if others == [[]]:
        raise InputError(f"{settings.test} has no rows")
    splits = _split(train, others[0] if others else [], settings)
    if "number" in rewards:
        for file in files:
            file.check(_check_has_number)
    elif rewards == ("exact",) and not is_choice and "\n#### " in str(train[0]["answer"]):
        stages.announce("the reward asks for the whole answer: add --reward number to compare only what follows ####")
    return PromptData(files, splits, _shared_labels(files, settings) if is_choice else None, checksum)


def _check_has_number(row: Row) -> None:
    if not final_number(str(row["answer"])):
        raise InputError(f"--reward number finds no number in the answer {row['answer']!r:.60}")


def _split(rows: Rows, test: Rows, settings: PromptSettings) -> dict[str, Rows]:
    """Rows with equal prompts stay together, and those with a prompt of `test` go, so none held out is trained on.

    The prompts are ordered by their hashes, so sorting a file changes nothing, and adding rows moves few of the others.
    """
    key = _hash if settings.splits_by_content else lambda row: json.dumps(row["prompt"], sort_keys=True)
    by_prompt: dict[str, Rows] = {}
    for row in rows:
        by_prompt.setdefault(key(row), []).append(row)
    for row in test:
        by_prompt.pop(key(row), None)
    keys, count = list(by_prompt), len(by_prompt)
    has = f"{settings.task} has {count:,} different prompts" + (" that are not in --test" if test else "")
    if settings.held_out is None and count < _MIN_PROMPTS:
        raise InputError(f"{has}, and {_MIN_PROMPTS} are needed to hold some out")
    tested = 0 if test else settings.held_out or min(count // 5, _MAX_TEST)
    held = tested + (settings.held_out or min(count // 10, _MAX_VALIDATION))
    if held >= count:
        raise InputError(f"{has}, and --held-out {settings.held_out} takes {held:,}, which leaves none to train on")
    keys = sorted(keys) if settings.splits_by_content else [keys[index] for index in _SHUFFLE.permutation(count)]
    parts = keys[held:], keys[tested:held], keys[:tested]
    train, validation, own_test = ([row for one in part for row in by_prompt[one]] for part in parts)
    return {"train": train, "validation": validation, "test": test or own_test}


def _hash(row: Row) -> str:
    """Of the prompt's words, however they are spelt, and whether they are a text or messages."""
    prompt = row["prompt"]
    if isinstance(prompt, list):
        prompt = " ".join(message.get("content") or str(message.get("tool_calls")) for message in prompt)
    return hashlib.sha256(_folded(prompt).encode()).hexdigest()


def _folded(text: str) -> str:
    """Without its case, its spacing or its form in Unicode."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _shared_labels(files: Sequence[PromptFile], settings: PromptSettings) -> list[str] | None:
    """The choices, if all rows have the same. A row that has none gets the different answers of the training file."""
    train = files[0]
    if settings.splits_by_content and any(row.get("choices") is None for row in train.rows.values()):
        train.check(partial(_check_spelling, seen={}))
    for file in files:
        file.check(_check_choices)
    rows = [row for file in files for row in file.rows.values()]
    if bare := [row for row in rows if row.get("choices") is None]:
        answers = _answers(train)
        for file in files[1:]:
            file.check(partial(_check_known, answers=answers, train=train.path))
        if len(bare) == len(rows):
            return answers
        for row in bare:
            row["choices"] = answers
    first = rows[0]["choices"]
    return list(first) if all(set(row["choices"]) == set(first) for row in rows) else None


def _answers(file: PromptFile) -> list[str]:
    answers = sorted({str(row["answer"]) for row in file.rows.values()})
    if len(answers) < 2:
        raise InputError(
            f'every answer in {file.path} is {answers[0]!r:.40}: add other answers, or "choices" to each row'
        )
    if len(answers) > _MAX_LABELS:
        raise InputError(
            f"{file.path} has {len(answers):,} different answers, and over {_MAX_LABELS} are hardly labels to choose "
            'from: add "choices" to each row, or use --objective likelihood'
        )
    return answers


def _check_spelling(row: Row, seen: dict[str, str]) -> None:
    """Where the answers make the choices, two spellings of one would compete as two."""
    answer = str(row["answer"])
    if (twin := seen.setdefault(_IDLE_END.sub("", _folded(answer)), answer)) != answer:
        raise InputError(
            f"the answer {answer!r:.40} looks like another spelling of {twin!r:.40}, in case, spacing or Unicode "
            'form: write them alike, or give every row its "choices" if they do differ'
        )


def _check_choices(row: Row) -> None:
    if not str(row["answer"]).strip():
        raise InputError("the answer is blank, so it cannot be chosen")
    if row.get("choices") is not None:
        place_of_answer(row, checked_choices(row["choices"]))


def _check_known(row: Row, answers: list[str], train: Path) -> None:
    if row.get("choices") is None and str(row["answer"]) not in answers:
        raise InputError(f"no row of {train} has the answer {row['answer']!r:.40}; they have {answers!r:.80}")
