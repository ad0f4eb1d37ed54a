"""From prompts and answers to tokens, as the tokenizer and its chat template mean them."""

from __future__ import annotations

from typing import Any, NamedTuple

from es.errors import InputError, first_line

Messages = list[dict[str, Any]]
_ROLES = ("system", "user", "assistant", "tool")
_MARK = "SeedwiseAnswerMark"  # stands for an answer, to see what a template writes after it


class _Closing(NamedTuple):
    """What a chat template writes after the assistant's message."""

    whole: str
    spoken: str  # the part that the model says, up to the end of its turn
    token: int | None  # that end, if it is a token of its own


class Prompter:
    """A prompt is text, or with `chat` a list of messages too. A last message by the assistant is continued."""

    def __init__(self, tokenizer: Any, chat: bool) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        self._closing: _Closing | None = None  # found with the first conversation

    @property
    def end_of_turn(self) -> int | None:
        """The template's token for it. It is known once a prompt has been encoded."""
        return None if self._closing is None else self._closing.token

    def encode(self, prompt: Any, answer: str | None, end_of_text: list[int]) -> tuple[list[int], list[int]]:
        """The tokens of the prompt, and of the answer, if any, with its end of turn or else `end_of_text`."""
        if self._chat and isinstance(prompt, str | list):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            if not all(isinstance(message, dict) for message in messages):
                raise InputError(f'each message must be a dict with a "role" and a "content", not {messages!r:.60}')
            prompt = self._opening(messages)
            _check_roles(messages, prompt)
            self._closing = self._closing or self._find_closing(messages)
            if answer is not None:
                answer = self._as_said(messages, prompt, answer, self._closing)
            if self._closing.spoken:
                end_of_text = []
        if not isinstance(prompt, str):
            raise InputError(f'"prompt" must be text, or messages if there is a chat template, not {prompt!r:.60}')
        tokens = self._tokenizer.encode(prompt, add_special_tokens=not self._chat, verbose=False)
        if answer is None:
            return tokens, []
        return tokens, self._tokens_after(prompt, answer) + end_of_text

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
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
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
