"""From prompts and answers to tokens, as the tokenizer and its chat template mean them."""

from __future__ import annotations

import itertools
import re
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from es.core.errors import InputError, first_line
from es.lm import models as anatomy
from es.lm import models as limits
from es.lm.rewards import Row
from es.lm.scoring import Question

Messages = list[dict[str, Any]]
_ROLES = ("system", "user", "assistant", "tool")
_MARK = "SeedwiseAnswerMark"  # stands for an answer, to see what a template writes after it
_OUR_KEYWORDS = ("messages", "conversation", "tokenize", "add_generation_prompt", "continue_final_message")
_CACHE_BYTES = 2**28
_ENTRY_BYTES = 300  # about what Python takes for a key and an array, apart from their contents


class _Closing(NamedTuple):
    """What a chat template writes after the assistant's message."""

    whole: str
    spoken: str  # the part that the model says, up to the end of its turn
    token: int | None  # that end, if it is a token of its own


class Prompter:
    """A prompt is text, or with `chat` a list of messages too. A last message by the assistant is continued."""

    def __init__(self, tokenizer: Any, chat: bool, options: Mapping[str, Any] | None = None) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        self._options = _checked_options(options or {}, tokenizer, chat)
        self._closing: _Closing | None = None
        if chat:
            with suppress(InputError):  # A template that rejects this shows its closing with the first conversation.
                self._closing = self._find_closing([{"role": "user", "content": "?"}])
        self._cache: dict[Hashable, array[int]] = {}
        self._room = _CACHE_BYTES

    @property
    def end_of_turn(self) -> int | None:
        """The template's token for it."""
        return None if self._closing is None else self._closing.token

    @property
    def closing_text(self) -> str:
        """What ends a turn, if the template has no token for that."""
        return "" if self._closing is None or self._closing.token is not None else self._closing.spoken

    def encode(self, prompt: Any, answer: str | None, end_of_text: list[int]) -> tuple[list[int], list[int]]:
        """The tokens of the prompt, and of the answer, if any, with its end-of-turn token or else `end_of_text`."""
        key = prompt if isinstance(prompt, str) else (repr(prompt),)
        tokens = self._cached(key, lambda: self._prompt_tokens(prompt))
        if answer is None:
            return tokens, []
        answer_tokens = self._cached((key, answer), lambda: self._answer_tokens(prompt, answer))
        if self.end_of_turn is not None:
            return tokens, answer_tokens
        return tokens, answer_tokens + end_of_text

    def _cached(self, key: Hashable, encode: Callable[[], list[int]]) -> list[int]:
        """A full cache keeps what it has. Rows come round once an epoch, so newer ones would be of no more use."""
        if key in self._cache:
            return self._cache[key].tolist()
        tokens = encode()
        if self._room > 0:
            self._cache[key] = array("i", tokens)
            self._room -= _ENTRY_BYTES + 4 * len(tokens) + len(str(key))
        return tokens

    def _messages(self, prompt: Any) -> Messages | None:
        """None for a text that is read as it is."""
        if not isinstance(prompt, str) and not (self._chat and isinstance(prompt, list)):
            raise InputError(f'"prompt" must be text, or messages if there is a chat template, not {prompt!r:.60}')
        if not self._chat:
            return None
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not all(isinstance(message, dict) for message in messages):
            raise InputError(f'each message must be a dict with a "role" and a "content", not {messages!r:.60}')
        return messages

    def _prompt_tokens(self, prompt: Any) -> list[int]:
        messages = self._messages(prompt)
        if messages is None:
            return self._tokenizer.encode(prompt, add_special_tokens=True, verbose=False)
        opening = self._opening(messages)
        _check_roles(messages, opening)
        self._closing = self._closing or self._find_closing(messages)
        return self._bare_tokens(opening)

    def _answer_tokens(self, prompt: Any, answer: str) -> list[int]:
        messages = self._messages(prompt)
        if messages is None or self._closing is None:
            return self._tokens_after(prompt, answer)
        opening = self._opening(messages)
        return self._tokens_after(opening, self._as_said(messages, opening, answer, self._closing))

    def _opening(self, messages: Messages) -> str:
        """All that comes before the model's first word."""
        if _is_begun(messages):
            return self._render(messages, continue_final_message=True)
        return self._render(messages, add_generation_prompt=True)

    def _as_said(self, messages: Messages, opening: str, answer: str, closing: _Closing) -> str:
        """A template may trim the answer, or put something in front of it."""
        conversation = self._render(_answered(messages, answer))
        if conversation.startswith(opening) and conversation.endswith(closing.whole):
            answer = conversation.removeprefix(opening).removesuffix(closing.whole)
        return answer + closing.spoken

    def _find_closing(self, messages: Messages) -> _Closing:
        _, mark, whole = self._render(_answered(messages, _MARK)).rpartition(_MARK)
        if not mark:
            return _Closing("", "", None)
        added = self._tokenizer.get_added_vocab()
        written = [text for text in added if text.strip() and text in whole]
        if not written:
            return _Closing(whole, whole.rstrip(), None)
        end = min(written, key=lambda text: (whole.index(text), -len(text)))
        return _Closing(whole, whole[: whole.index(end)] + end, added[end])

    def _render(self, messages: Messages, **options: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **options, **self._options)
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"the chat template rejects these messages ({first_line(error)}): change them, or turn chat off and "
                "write the prompt as text"
            ) from None

    def _tokens_after(self, prompt: str, answer: str) -> list[int]:
        """The answer's tokens in the joined text. On its own, SentencePiece would put a space in front of it.

        A token of the joined text may span both. The prompt then keeps the tokens that generation starts from, and
        the answer gets those that it has at the start of a line.
        """
        for before in (prompt, "\n"):
            try:
                head = self._bare_tokens(before)
                joined = self._bare_tokens(before + answer)
            except Exception:  # A tokenizer with no token for the unknown cannot spell every joined text.
                continue
            if joined[: len(head)] == head and len(joined) > len(head):
                return joined[len(head) :]
        return self._bare_tokens(answer)

    def _bare_tokens(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _checked_options(options: Any, tokenizer: Any, chat: bool) -> dict[str, Any]:
    """A template ignores a keyword that it does not know, so that is refused here."""
    if not isinstance(options, Mapping):
        raise InputError(f"chat_options must be a dict of keywords for the chat template, not {options!r:.60}")
    for key in options:
        if not chat:
            raise InputError(f"the chat option {key} is for the chat template, and none is in use")
        if key in _OUR_KEYWORDS:
            raise InputError(f"the chat option {key} cannot be set: it follows from each row's messages")
        templates = tokenizer.chat_template
        source = "".join(templates.values()) if isinstance(templates, dict) else templates
        if key not in re.findall(r"\w+", source):
            raise InputError(f"this model's chat template never reads {key!r}: drop that chat option")
    return dict(options)


def _check_roles(messages: Messages, rendered: str) -> None:
    """Many templates skip a message whose role they do not know, such as "User" or "human"."""
    for message in messages:
        role = message.get("role")
        content = message.get("content")
        if role not in _ROLES and isinstance(content, str) and content.strip() not in rendered:
            raise InputError(f"the chat template leaves out the role {role!r}: use one of {', '.join(_ROLES)}")


def _is_begun(messages: Messages) -> bool:
    """Whether the assistant's turn has begun."""
    return any(last.get("role") == "assistant" for last in messages[-1:])


def _answered(messages: Messages, answer: str) -> Messages:
    if not _is_begun(messages):
        return [*messages, {"role": "assistant", "content": answer}]
    *earlier, last = messages
    content = last["content"]
    rest = answer if isinstance(content, str) else [{"type": "text", "text": answer}]
    return [*earlier, last | {"content": content + rest}]


_ENDING = 2  # the last characters of a prompt, which decide how a label after it is spelt


def checked_choices(choices: Any) -> list[str]:
    is_list = isinstance(choices, list | tuple)
    if not is_list or not all(isinstance(choice, str) and choice.strip() for choice in choices):
        raise InputError(f'"choices" must be a list of texts, none of them blank, not {choices!r:.60}')
    if len(choices) < 2 or len(set(choices)) < len(choices):
        raise InputError(f'"choices" must have two or more texts, all different, not {choices!r:.60}')
    return list(choices)


def place_of_answer(row: Row, choices: Sequence[str]) -> int:
    if "answer" not in row:
        raise InputError('a choice needs an "answer" in every row')
    answer = str(row["answer"])
    if answer not in choices:
        raise InputError(f'the answer {answer!r:.40} is not one of the "choices" {choices!r:.60}: give its very text')
    return choices.index(answer)


class Encoding:
    def __init__(self, tokenizer: Any, chat: bool | None, options: Mapping[str, Any] | None) -> None:
        if chat and not tokenizer.chat_template:
            raise InputError("this model's tokenizer has no chat template: turn chat off")
        self._tokenizer = tokenizer
        self._chat = bool(tokenizer.chat_template) if chat is None else chat
        self._prompter = Prompter(tokenizer, self._chat, options)
        self._labels: dict[tuple[str, ...], list[list[int]]] = {}  # by the end of the prompt, and the labels

    def ends(self, model: Any) -> list[int]:
        """The tokens that end a text."""
        configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        if not isinstance(configured, list | tuple):
            configured = [configured]
        ends = [self._tokenizer.eos_token_id, *configured, self._prompter.end_of_turn]
        return [end for end in dict.fromkeys(ends) if end is not None]

    def stops(self) -> list[str]:
        """The texts that end a turn of the chat template."""
        return [closing] if (closing := self._prompter.closing_text) else []

    def wrapping(self, model: Any) -> list[int]:
        """The tokens that an encoder-decoder writes around every text."""
        return self._tokenizer(text_target="").input_ids if anatomy.is_encoder_decoder(model) else []

    def prompt(self, model: Any, row: Row, new_tokens: int = 0) -> list[int]:
        tokens, _ = self._prompter.encode(row.get("prompt"), None, [])
        self._check(model, tokens, [], new_tokens)
        return tokens

    def answered(self, model: Any, row: Row) -> tuple[list[int], list[int]]:
        """The tokens of the prompt, and of the answer with its end."""
        if "answer" not in row:
            raise InputError('the likelihood needs an "answer" in every row')
        tokens, _ = self._prompter.encode(row.get("prompt"), None, [])
        answer = self._after(model, row["prompt"], str(row["answer"]))
        self._check(model, tokens, [answer], 0)
        return tokens, answer

    def choices(self, model: Any, row: Row, labels: Sequence[str] | None) -> Sequence[str]:
        """A classifier's own labels, or else the given ones, or else the row's choices."""
        if anatomy.is_classifier(model):
            return anatomy.labels_of(model.config)
        if labels is None and row.get("choices") is None:
            raise InputError('a choice needs "choices" in every row, or the argument choices for all of them')
        return labels or checked_choices(row["choices"])

    def question(self, model: Any, row: Row, labels: Sequence[str] | None) -> Question:
        tokens = self.prompt(model, row)
        choices = self.choices(model, row, labels)
        if anatomy.is_classifier(model):
            return Question(tokens, [[output] for output in range(len(choices))], place_of_answer(row, choices), True)
        if labels is None:
            spelt = self._spelt(model, row["prompt"], choices)
            endless = [choice[:-1] for choice in spelt]
            spelt = spelt if _clash(endless) else endless
        else:
            spelt = self._spelt_labels(model, row["prompt"], labels)
        self._check(model, tokens, spelt, 0)
        return Question(tokens, spelt, place_of_answer(row, choices), labels is not None)

    def _after(self, model: Any, prompt: Any, text: str) -> list[int]:
        if anatomy.is_encoder_decoder(model):
            return self._tokenizer(text_target=text, verbose=False).input_ids
        return self._prompter.encode(prompt, text, self.ends(model)[:1])[1]

    def _spelt(self, model: Any, prompt: Any, choices: Sequence[str]) -> list[list[int]]:
        spelt = [self._after(model, prompt, choice) for choice in choices]
        if clash := _clash(spelt):
            first, second = (choices[place] for place in clash)
            raise InputError(f"this model's tokenizer cannot tell the choice {first!r:.40} from {second!r:.40}")
        return spelt

    def _spelt_labels(self, model: Any, prompt: Any, labels: Sequence[str]) -> list[list[int]]:
        """After a short prompt that ends alike, so that many labels need not be tokenised for every row."""
        if isinstance(prompt, list) and prompt[-1].get("role") == "assistant":
            return self._spelt(model, prompt, labels)
        key = ("?" if self._chat else prompt[-_ENDING:], *labels)
        if key not in self._labels:
            self._labels[key] = self._spelt(model, key[0], labels)
        return self._labels[key]

    def _check(self, model: Any, prompt: list[int], answers: Sequence[list[int]], new_tokens: int) -> None:
        if not prompt or not all(answers):
            raise InputError(f"the {'answer' if prompt else 'prompt'} has no tokens")
        more = max(map(len, answers), default=new_tokens)
        needed = max(len(prompt), more) if anatomy.is_encoder_decoder(model) else len(prompt) + more
        context = limits.context_length(model)
        if needed > context:
            following = f" and up to {more} follow" if more else ""
            raise InputError(
                f"the prompt has {len(prompt):,} tokens{following}, but the model reads at most {context:,}: shorten it"
                + (", or lower max_new_tokens" if new_tokens else "")
            )
        highest = max(itertools.chain(prompt, *answers))
        if highest >= limits.vocabulary_size(model):
            raise InputError(
                f"the model has no embedding for the token {self._tokenizer.decode([highest])!r}, number {highest:,}: "
                "use the model's own tokenizer, or resize its embeddings"
            )


def _clash(choices: Sequence[list[int]]) -> tuple[int, int] | None:
    """The places of two choices, of which the second starts with all of the first."""
    order = sorted(range(len(choices)), key=choices.__getitem__)
    for first, second in itertools.pairwise(order):
        if choices[second][: len(choices[first])] == choices[first]:
            return first, second
    return None
