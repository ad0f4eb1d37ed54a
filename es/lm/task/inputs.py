"""All that a fine-tune reads before it loads the model: its rows, and its rewards."""

from __future__ import annotations

import hashlib
import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from es.core import stages
from es.core.errors import InputError
from es.core.noise.philox import Key, Stream
from es.core.settings import is_reference
from es.data import user
from es.lm.prompts import checked_choices, place_of_answer
from es.lm.rewards import Reward, exact_match, named
from es.lm.settings import PromptSettings, with_newlines
from es.lm.task import rows
from es.lm.task import rows as columns
from es.lm.task.arithmetic import countdown_reward, final_number, same_number
from es.lm.task.rows import File, folded

Rows = list[dict[str, Any]]
_MIN_PROMPTS, _MAX_VALIDATION, _MAX_TEST = 10, 100, 500
_SPLIT = Key(0, Stream.DATA, parameter=1)


def splits_of(all_rows: Rows, test: Rows | None, settings: PromptSettings) -> dict[str, Rows]:
    """Rows with equal prompts stay together, and those with a prompt of `test` go, so none held out is trained on.

    The prompts are ordered by their hashes, so sorting a file changes nothing, and adding rows moves few of the others.
    """
    key = _hash if settings.splits_by_content else _as_written
    by_prompt: dict[str, Rows] = {}
    for row in all_rows:
        by_prompt.setdefault(key(row), []).append(row)
    for row in test or ():
        by_prompt.pop(key(row), None)
    keys = list(by_prompt)
    keys = sorted(keys) if settings.splits_by_content else [keys[index] for index in _SPLIT.permutation(len(keys))]
    tested, validated = _held_out_sizes(len(keys), settings.task, test is not None, settings.held_out)
    parts = keys[:tested], keys[tested : tested + validated], keys[tested + validated :]
    own_test, validation, train = ([row for one in part for row in by_prompt[one]] for part in parts)
    return {"train": train, "validation": validation, "test": test or own_test}


def _as_written(row: dict[str, Any]) -> str:
    return json.dumps(row["prompt"], sort_keys=True)


def _hash(row: dict[str, Any]) -> str:
    """Of the prompt's words, however they are spelt, and whether they are a text or messages."""
    prompt = row["prompt"]
    if isinstance(prompt, list):
        prompt = " ".join(message.get("content") or str(message.get("tool_calls")) for message in prompt)
    return hashlib.sha256(folded(prompt).encode()).hexdigest()


def _held_out_sizes(count: int, path: str, has_test: bool, held_out: int | None) -> Sequence[int]:
    """How many of `count` prompts go to the test, and how many to validation."""
    has = f"{path} has {count:,} different prompts" + (" that are not in --test" if has_test else "")
    if held_out is None:
        if count < _MIN_PROMPTS:
            raise InputError(f"{has}, and {_MIN_PROMPTS} are needed to hold some out")
        return [0 if has_test else min(count // 5, _MAX_TEST), min(count // 10, _MAX_VALIDATION)]
    sizes = [0 if has_test else held_out, held_out]
    if sum(sizes) >= count:
        raise InputError(f"{has}, and --held-out {held_out} takes {sum(sizes):,}, which leaves none to train on")
    return sizes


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


_REWARDS: dict[str, Reward] = {"exact": exact_match, "number": same_number, "countdown": countdown_reward}


@dataclass(frozen=True)
class Data:
    files: list[rows.File]  # the task's, and then that of --test
    splits: dict[str, Rows]
    labels: list[str] | None  # for --objective choice, if all rows have the same choices
    checksum: int

    @property
    def about(self) -> str:
        about = "prompts: " + ", ".join(f"{len(part):,} {split}" for split, part in self.splits.items())
        dropped = sum(len(file.rows) for file in self.files) - sum(map(len, self.splits.values()))
        return about + (f", and {dropped:,} left out because the test has them" if dropped else "")


def read_data(settings: PromptSettings) -> Data:
    rewards = settings.reward
    needs_answer = settings.objective in ("likelihood", "choice") or "exact" in rewards or "number" in rewards
    template = settings.prompt_template and with_newlines(settings.prompt_template)
    files = []
    checksum = 0
    for path in map(Path, filter(None, [settings.task, settings.test])):
        written = rows.parse(path, settings.encoding)
        if needs_answer and settings.splits_by_content:
            written.check(partial(columns.check_reply, imitated=settings.objective == "likelihood"))
        checksum = zlib.crc32(json.dumps(list(written.rows.values()), sort_keys=True).encode(), checksum)
        files.append(written.completed(needs_answer, template))
    train, *others = (list(file.rows.values()) for file in files)
    if others == [[]]:
        raise InputError(f"{settings.test} has no rows")
    splits = splits_of(train, others[0] if others else None, settings)
    if "number" in rewards:
        for file in files:
            file.check(_check_has_number)
    elif rewards == ("exact",) and settings.objective != "choice" and "\n#### " in str(train[0]["answer"]):
        stages.announce("the reward asks for the whole answer: add --reward number to compare only what follows ####")
    if settings.objective == "choice" and settings.splits_by_content:
        check_spellings(files[0])
    labels = shared_labels(files) if settings.objective == "choice" else None
    return Data(files, splits, labels, checksum)


def _check_has_number(row: dict[str, Any]) -> None:
    if not final_number(str(row["answer"])):
        raise InputError(f"--reward number finds no number in the answer {row['answer']!r:.60}")


def completions_keywords(settings: PromptSettings) -> dict[str, Any]:
    """For `Completions`. This runs the user's files of rewards."""
    functions = [user.import_name(name) if is_reference(name) else _REWARDS[name] for name in settings.reward]
    names = [name.rpartition(":")[2] for name in settings.reward]
    return {
        **{name: getattr(settings, name) for name in ("objective", "samples", "temperature", "chat", "reuse")},
        "reward": named(names, functions),
        "reward_weights": settings.reward_weight,
        "stop": settings.stops,
        "chat_options": settings.chat_options,
    }
