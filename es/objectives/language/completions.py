"""What a language model makes of prompts, as a reward for `Trainer`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from es.errors import InputError, check_choice, check_integer, check_number
from es.members import from_members, is_compiling, per_member
from es.objectives.language import limits, static
from es.objectives.language.decoding import decode
from es.objectives.language.prompting import Prompter
from es.objectives.language.reading import PLAIN, QUICKEST, Reader, Shortcuts, left_padded
from es.objectives.language.rewards import Reward, Rewards, Row, exact_match
from es.objectives.language.static_decoding import static_decode
from es.objectives.language.static_likelihood import static_likelihood
from es.objectives.language.texts import Ending, Written, checked_stops
from es.objectives.language.trial import cache_bytes_per_token, can_be_static, safe_shortcuts
from es.protocols import Objective

OBJECTIVES = ("reward", "likelihood")


def _check_batch(rows: Any) -> None:
    if not isinstance(rows, list | tuple) or not rows or not all(isinstance(row, Mapping) for row in rows):
        raise InputError('a batch must be a list of one or more dicts, such as [{"prompt": ..., "answer": ...}]')


def _kind(model: Any) -> str:
    """A model's copies are of the same kind."""
    return repr((type(model), vars(model.config), getattr(model, "active_peft_config", None)))


class Completions(Objective):
    """`es.Trainer(strategy, es.Completions(tokenizer))` fine-tunes a `transformers` causal model.

    The strategy needs `maximize=True`. A batch is a list of rows: dicts with a "prompt", and usually an "answer".
    A prompt is text, or a list of chat messages. If the last one is the assistant's, it is continued.

    Args:
        reward: `reward(text, row)` gives a number for the generated text. By default 1 if it is the answer, else 0.
            It may be in TRL's form, `reward(completions, **kwargs)`. A list of rewards is added up.
        reward_weights: one for each reward. By default all are 1.
        objective: "likelihood" generates nothing, and scores the mean log-probability of the answer's tokens.
        max_new_tokens: where generation stops if the text or the turn has not ended.
        stop: a text, or a list of them, at which generation stops too. It is left out of the result.
        temperature: 0 is greedy. Otherwise tokens are sampled, from the seed.
        chat: whether to wrap prompts in the tokenizer's chat template. By default, if it has one.
        chat_options: keywords for the chat template.
    """

    is_reward = True
    repeats_itself = True

    def __init__(
        self,
        tokenizer: Any,
        *,
        reward: Reward | Sequence[Reward] | Mapping[str, Reward] = exact_match,
        reward_weights: Sequence[float] | None = None,
        objective: str = "reward",
        max_new_tokens: int = 32,
        stop: str | Sequence[str] = (),
        temperature: float = 0.0,
        chat: bool | None = None,
        chat_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not hasattr(tokenizer, "eos_token_id"):
            raise InputError(f"expected a transformers tokenizer, not {type(tokenizer).__name__}")
        self.objective = check_choice("objective", objective, OBJECTIVES)
        self.has_example_losses = objective == "likelihood"
        self._tokenizer = tokenizer
        self._rewards = Rewards(reward, reward_weights, tokenizer)
        self._stops = checked_stops(stop)
        self._limit = check_integer("max_new_tokens", max_new_tokens, 1)
        self._temperature = check_number("temperature", temperature, zero=True)
        if chat and not tokenizer.chat_template:
            raise InputError("this model's tokenizer has no chat template: turn chat off")
        self._prompter = Prompter(tokenizer, bool(tokenizer.chat_template) if chat is None else chat, chat_options)
        self._tried: dict[str, Shortcuts] = {}  # by kind of model
        self._static: dict[str, bool] = {}  # likewise

    def count_examples(self, batch: Any) -> int | None:
        return len(batch) if isinstance(batch, list | tuple) else None

    def held_bytes(self, model: Any, batch: Any) -> int:
        """The most that one member's keys and values take, with the padding that a compiler needs."""
        _check_batch(batch)
        if self.objective == "likelihood":
            return 0
        prompts = self._prompts(model, batch)
        length = max(map(len, prompts)) + self._limit
        if not self._shortcuts_up_to(model, length).cache:
            return 0
        return len(prompts) * static.padded_length(model, length) * cache_bytes_per_token(model, self._tokenizer)

    def __call__(self, model: Any, rows: Sequence[Row]) -> Tensor:
        """One value a row."""
        _check_batch(rows)
        if self.objective == "likelihood":
            return self.likelihood(model, rows)
        members = self._texts(model, rows)
        rewards = [self._rewards.score(texts, rows).totals for texts in members]
        return from_members(torch.tensor(rewards, dtype=torch.float64))

    @torch.no_grad()
    def generate(self, model: Any, rows: Sequence[Row]) -> list[str | None]:
        """The text after each prompt, or None where the logits were NaN."""
        return [None if text is None else str(text) for text in self._texts(model, rows)[0]]

    def reward(self, text: str | None, row: Row) -> float:
        return self._rewards.score([text], [row]).totals[0]

    def likelihood(self, model: Any, rows: Sequence[Row]) -> Tensor:
        prompts, answers = zip(*(self.encode(model, row, with_answer=True) for row in rows), strict=True)
        joined = [(prompt + answer)[:-1] for prompt, answer in zip(prompts, answers, strict=True)]
        if self._is_static(model, max(map(len, joined))):
            return static_likelihood(model, joined, answers)
        targets, counted = left_padded(answers, -100, model.device)
        logits = self._reader(model, joined, 0).last_logits(targets.shape[1])
        each = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        return -each.view(targets.shape).sum(1) / counted.sum(1)

    def encode(self, model: Any, row: Row, with_answer: bool) -> tuple[list[int], list[int]]:
        """The tokens of the prompt, and of the answer with its end. It refuses what the model cannot hold."""
        if with_answer and "answer" not in row:
            raise InputError('the likelihood needs an "answer" in every row')
        written = str(row["answer"]) if with_answer else None
        tokens, answer = self._prompter.encode(row.get("prompt"), written, self._ends(model)[:1])
        if not tokens or (with_answer and not answer):
            raise InputError(f"the {'answer' if tokens else 'prompt'} has no tokens")
        more = len(answer) or self._limit
        context = limits.context_length(model)
        if len(tokens) + more > context:
            raise InputError(
                f"the prompt has {len(tokens):,} tokens and up to {more} follow, but the model reads at most "
                f"{context:,}: shorten it" + ("" if with_answer else ", or lower max_new_tokens")
            )
        highest = max(tokens + answer)
        if highest >= limits.vocabulary_size(model):
            raise InputError(
                f"the model has no embedding for the token {self._tokenizer.decode([highest])!r}, number {highest:,}: "
                "use the model's own tokenizer, or resize its embeddings"
            )
        return tokens, answer

    def _shortcuts(self, model: Any) -> Shortcuts:
        """Each kind of model is tried once."""
        kind = _kind(model)
        if kind not in self._tried:
            shortcuts = safe_shortcuts(model, self._tokenizer)
            if shortcuts is None:
                return PLAIN
            self._tried[kind] = shortcuts
        return self._tried[kind]

    def _shortcuts_up_to(self, model: Any, length: int) -> Shortcuts:
        shortcuts = self._shortcuts(model)
        if length > limits.steady_length(model):
            return PLAIN
        return shortcuts

    def _is_static(self, model: Any, length: int) -> bool:
        """Whether rows of this length go to the compiler."""
        if not is_compiling() or length > limits.unmasked_length(model) or self._shortcuts(model) != QUICKEST:
            return False
        if any(part.training and getattr(part, "gradient_checkpointing", False) for part in model.modules()):
            return False  # It keeps no cache then.
        kind = _kind(model)
        if kind not in self._static:
            self._static[kind] = can_be_static(model, self._tokenizer)
        return self._static[kind]

    def _reader(self, model: Any, sequences: Sequence[list[int]], more: int) -> Reader:
        """For sequences that may grow by `more` tokens."""
        shortcuts = self._shortcuts_up_to(model, max(map(len, sequences)) + more)
        return Reader(model, sequences, self._pad(model), shortcuts)

    def _pad(self, model: Any) -> int:
        """It is masked, so any token that the model has will do."""
        pad = self._tokenizer.pad_token_id or 0
        return pad if pad < limits.vocabulary_size(model) else 0

    def _ends(self, model: Any) -> list[int]:
        configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        if not isinstance(configured, list | tuple):
            configured = [configured]
        ends = [self._tokenizer.eos_token_id, *configured, self._prompter.end_of_turn]
        return [end for end in ends if end is not None]

    def _prompts(self, model: Any, rows: Sequence[Row]) -> list[list[int]]:
        return [self.encode(model, row, with_answer=False)[0] for row in rows]

    def _texts(self, model: Any, rows: Sequence[Row]) -> list[list[Written | None]]:
        """By member, and then by row."""
        prompts = self._prompts(model, rows)
        ending = Ending(self._tokenizer, self._ends(model), self._stops)
        reader = self._reader(model, prompts, self._limit)
        if self._is_static(model, max(map(len, prompts)) + self._limit):
            tokens = static_decode(model, reader, prompts, ending, self._limit, self._temperature)
        else:
            tokens = decode(reader, ending, self._limit, self._temperature, model.device)
        return [[ending.text(sequence) for sequence in member] for member in per_member(tokens).tolist()]
