"""Reading `FILE.jsonl`, which has one JSON object a line, and finding each row's prompt and answer."""

from __future__ import annotations

import json
import math
import string
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from es.core import stages
from es.core.errors import InputError
from es.core.files import read_text
from es.lm.prompts import Row


def completed(row: dict[str, Any], needs_answer: bool, template: str | None = None) -> dict[str, Any]:
    """The row with a "prompt", and with an "answer" if it has one by any name. Its other columns stay."""
    prompt_key = _first(row, _PROMPTS)
    answer_key = _first(row, _ANSWERS)
    earlier, reply = _parted(row.get("messages"))
    if needs_answer and answer_key is None and reply is not None:
        prompt_key = "messages"  # A "prompt" beside them is often their first turn, which the reply is not to.
    found = dict(row)

    if template is not None:
        found["prompt"] = _RowFormatter().vformat(template, (), row)
    elif prompt_key is None:
        raise InputError(f"it has no {_listed(_PROMPTS)}; {_keys(row)}: put one in --prompt-template, as '{{KEY}}'")
    else:
        found["prompt"] = earlier if prompt_key == "messages" else row[prompt_key]
    _check_prompt("prompt" if template is not None else str(prompt_key), found["prompt"])

    if answer_key is not None:
        before, content = _parted(row[answer_key])  # TRL writes a completion as a list of one message.
        found.setdefault("answer", row[answer_key] if before or content is None else content)
    elif reply is not None and prompt_key == "messages":
        found.setdefault("answer", reply)
    elif needs_answer and "answer" not in row:
        raise InputError(f'it has no {_listed(_ANSWERS)}, nor "messages" that end with the assistant\'s; {_keys(row)}')
    if needs_answer:
        _check_answer(answer_key or "answer", found["answer"])
    return found


def check_reply(row: Row, imitated: bool) -> None:
    """Only a reply's "content" becomes the answer, so one that says more is refused."""
    match row.get(_first(row, _ANSWERS) or "messages"):
        case [*_, {"role": "assistant"} as reply]:
            for key in (*_CALLS, *(_THOUGHTS if imitated else ())):
                if reply.get(key):
                    raise InputError(
                        f'the reply has "{key}", and only its "content" is learnt: write there what the model is to '
                        "say, and remove that key"
                    )


def check_rendered(row: Row, template: str, options: Container[str]) -> None:
    """Refuse a conversation of which the chat `template` would be given, or would show, only a part."""
    if not isinstance(row["prompt"], list):
        return
    if row.get("tools") and "tools" in template and "tools" not in options:
        raise InputError(
            'a row\'s "tools" are not shown to the model: give them for all rows, as --chat-option tools=JSON'
        )
    for key in _CALLS:
        if key not in template and any(message.get(key) for message in row["prompt"]):
            raise InputError(f'the chat template leaves out "{key}": write the call in "content", and remove that key')


def _first(row: Row, keys: Sequence[str]) -> str | None:
    """A table that was exported has null in the columns that a row does not use."""
    return next((key for key in keys if row.get(key) is not None), None)


def _listed(keys: Sequence[str]) -> str:
    *others, last = map(json.dumps, keys)
    return f"{', '.join(others)} or {last}"


def _keys(row: Row) -> str:
    names = (key if value is not None else f"{key} (null)" for key, value in row.items())
    return f"its keys are {', '.join(names) or 'none'}"


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    """One that calls a tool needs no content."""
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        return False
    return isinstance(value.get("content"), str) or (value.get("content") is None and bool(value.get("tool_calls")))


def _parted(messages: Any) -> tuple[Any, str | None]:
    """All but a final message by the assistant, and that message's text."""
    if messages and _is_chat(messages) and messages[-1]["role"] == "assistant":
        return messages[:-1], messages[-1].get("content")
    return messages, None


def _check_prompt(key: str, prompt: Any) -> None:
    if not prompt or not (isinstance(prompt, str) or _is_chat(prompt)):
        raise InputError(f'"{key}" must be text, or a list of "role" and "content" objects, not {prompt!r:.40}')


def _check_answer(key: str, answer: Any) -> None:
    if isinstance(answer, bool) or not isinstance(answer, str | int | float):
        raise InputError(f'"{key}" must be text or a number, not {answer!r:.40}')
    if isinstance(answer, float) and not math.isfinite(answer):
        raise InputError(f'"{key}" is {answer}, which is no finite number: put it in quotes, or drop the row')


class _RowFormatter(string.Formatter):
    """`str.format` over a row, with errors that name the column."""

    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Row) -> tuple[Any, str]:
        try:
            value = kwargs[field_name] if field_name in kwargs else super().get_field(field_name, args, kwargs)[0]
        except (LookupError, TypeError, AttributeError):
            value = None
        if value is None or callable(value):
            raise InputError(
                f"--prompt-template has {{{field_name}}}, which this row lacks; {_keys(kwargs)}. "
                "For a brace itself, write {{ or }}"
            )
        return value, field_name

    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
            value = ", ".join(map(str, value))
        elif isinstance(value, list | dict):
            value = json.dumps(value, ensure_ascii=False)
        return format(value, format_spec)


_MAX_BYTES = 2**30
_PROMPTS = ("prompt", "question", "problem", "messages")  # The first that a row has counts.
_ANSWERS = ("answer", "completion", "solution")
_CALLS = ("tool_calls", "function_call")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")


class _Decimal(float):
    """A number whose `str` is what the file has, such as 2.50. To `repr` and to JSON it is the plain float."""

    __slots__ = ("written",)
    written: str

    def __str__(self) -> str:
        return self.written


def _decimal(written: str) -> float:
    number = _Decimal(written)
    number.written = written
    return number


_DECODER = json.JSONDecoder(parse_float=_decimal)
_ENCODER = json.JSONEncoder(ensure_ascii=False)


@dataclass(frozen=True)
class PromptFile:
    path: Path
    rows: dict[int, dict[str, Any]]  # by line number

    def check(self, function: Callable[[dict[str, Any]], object], stage: str = "checking") -> None:
        """Call it on every row. If it refuses one, the error names the line."""
        for number, row in stages.counted(f"{stage} {self.path.name}", self.rows.items()):
            try:
                function(row)
            except ValueError as error:
                raise InputError(f"{self.path}, line {number}: {error}") from None

    def completed(self, needs_answer: bool, template: str | None = None) -> PromptFile:
        """With each row's "prompt" and "answer" under those names."""
        found: list[dict[str, Any]] = []
        self.check(lambda row: found.append(completed(row, needs_answer, template)))
        return PromptFile(self.path, dict(zip(self.rows, found, strict=True)))


def parse(path: Path, encoding: str | None = None) -> PromptFile:
    """The rows as they are written. Blank lines are skipped."""
    rows = {}
    lines = read_text(path, _MAX_BYTES, encoding).split("\n")  # splitlines() also cuts at U+2028
    for number, line in enumerate(stages.counted(f"reading {path.name}", lines), 1):
        if line := line.strip().removeprefix("\ufeff"):  # files that were joined keep their marks
            try:
                rows[number] = _checked(_DECODER.decode(line))
            except json.JSONDecodeError as error:
                hint = ": write one object a line, and nothing else" if line[:1] != "{" or line == "{" else ""
                raise InputError(f"{path}, line {number}: not valid JSON ({error.msg}){hint}") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {number}: {error}") from None
    return PromptFile(path, rows)


def _checked(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise InputError(f'expected one object a line, such as {{"prompt": ..., "answer": ...}}, not {row!r:.40}')
    _ENCODER.encode(row).encode()  # half a surrogate pair would crash the tokenizer
    return row
