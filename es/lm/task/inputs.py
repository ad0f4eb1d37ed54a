"""All that a fine-tune reads before it loads the model: its rows, and its rewards."""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from es.core import stages
from es.core.errors import InputError
from es.core.settings import is_reference
from es.data import user
from es.lm.rewards import Reward, exact_match, named
from es.lm.settings import PromptSettings, with_newlines
from es.lm.task import columns, rows
from es.lm.task.arithmetic import countdown_reward
from es.lm.task.final_number import final_number, same_number
from es.lm.task.labels import check_spellings, shared_labels
from es.lm.task.splits import Rows, splits_of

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
