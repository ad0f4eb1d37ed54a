"""From rows to the tokens of one model. What that model cannot hold is refused."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from es.core.errors import InputError
from es.lm import anatomy, limits
from es.lm.choosing import Question
from es.lm.prompting import Prompter
from es.lm.rewards import Row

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
