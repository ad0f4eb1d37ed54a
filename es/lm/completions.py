"""What a language model makes of prompts, as a reward for `Trainer`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from es.core.errors import InputError, check_choice, check_integer, check_number
from es.core.evaluating import evaluating
from es.core.members import from_members, per_member
from es.core.noise.philox import Key, Stream
from es.core.protocols import Objective, Occasion
from es.lm import models as anatomy
from es.lm import static_cache as static
from es.lm.fast_paths import Savings, Trust, cache_bytes_per_token, has_dropout
from es.lm.generation import Ending, Written, checked_stops, decode, static_decode
from es.lm.models import OneDnnProducts
from es.lm.prompts import Encoding, checked_choices
from es.lm.rewards import Reward, Rewards, Row, exact_match
from es.lm.runners import Causal, Item, Passes, Reader, Seq2Seq
from es.lm.scoring import Choosing, Likelihood, Scoring, answered, choosing, static_likelihood
from es.lm.shared_samples import ExpectedReward, Sample, Sampler

OBJECTIVES = ("reward", "likelihood", "choice")
MAX_NEW_TOKENS = 32
_SAMPLING = 3  # its place in the stream of the data's random numbers


def _check_batch(rows: Any) -> None:
    if not isinstance(rows, list | tuple) or not rows or not all(isinstance(row, Mapping) for row in rows):
        raise InputError('a batch must be a list of one or more dicts, such as [{"prompt": ..., "answer": ...}]')


def _autocast(model: Any, occasion: Occasion) -> AbstractContextManager[Any]:
    return torch.autocast(model.device.type, torch.bfloat16, enabled=occasion.autocast)


class Completions(Objective):
    """`es.Trainer(strategy, es.Completions(tokenizer))` fine-tunes a `transformers` model.

    The strategy needs `maximize=True`. A batch is a list of rows: dicts with a "prompt", and usually an "answer".
    A prompt is text, or a list of chat messages. If the last one is the assistant's, it is continued.

    Args:
        reward: `reward(text, row)` gives a number for the generated text. By default 1 if it is the answer, else 0.
            It may be in TRL's form, `reward(completions, **kwargs)`. A list of rewards is added up.
        reward_weights: one for each reward. By default all are 1.
        objective: "likelihood" generates nothing, and scores the mean log-probability of the answer's tokens.
            "choice" scores the log-probability of the answer among the choices.
        choices: those of every row. By default each row has its own "choices". A classifier has its own labels.
        samples: the unperturbed model writes this many texts for each prompt, and members are scored by how much
            likelier they make the better ones. By default every member writes its own text.
        max_new_tokens: where generation stops if the text or the turn has not ended.
        stop: a text, or a list of them, at which generation stops too. It is left out of the result.
        temperature: 0 is greedy. Otherwise tokens are sampled, from the seed. With `samples` it is only theirs, and
            they are drawn at 1 unless it is above 0.
        chat: whether to wrap prompts in the tokenizer's chat template. By default, if it has one.
        chat_options: keywords for the chat template.
        reuse: whether to compute only once what members or prompts have in common. It changes the last bits.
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
        choices: Sequence[str] | None = None,
        samples: int | None = None,
        max_new_tokens: int = MAX_NEW_TOKENS,
        stop: str | Sequence[str] = (),
        temperature: float = 0.0,
        chat: bool | None = None,
        chat_options: Mapping[str, Any] | None = None,
        reuse: bool = True,
    ) -> None:
        if not hasattr(tokenizer, "eos_token_id"):
            raise InputError(f"expected a transformers tokenizer, not {type(tokenizer).__name__}")
        self.objective = check_choice("objective", objective, OBJECTIVES)
        if choices is not None and objective != "choice":
            raise InputError('choices are for objective="choice"')
        if samples is not None and objective != "reward":
            raise InputError(f"samples are for a reward on written text, and the objective is {objective}")
        self._labels = None if choices is None else checked_choices(choices)
        self._samples = 0 if samples is None else check_integer("samples", samples, 2, 2**16)
        self._temperature = check_number("temperature", temperature, zero=True)
        if self._samples:
            self._temperature = self._temperature or 1.0
        self.has_example_losses = objective != "reward" or bool(self._samples)
        self._tokenizer = tokenizer
        self._rewards = Rewards(reward, reward_weights, tokenizer)
        self._stops = checked_stops(stop)
        self._limit = check_integer("max_new_tokens", max_new_tokens, 1)
        self._encoding = Encoding(tokenizer, chat, chat_options)
        self._trust = Trust(tokenizer)
        self._reuses = bool(reuse)
        self._savings: Savings | None = None
        self._kept: Sequence[Sequence[Row]] = ()
        self._kept_bytes = 0.0

    def keep(self, *row_lists: Sequence[Row], megabytes: float = 1024) -> None:
        """Keep what the model's frozen start makes of these rows, from their first use on. Earlier rows get room first.

        It is quickest if each list is in the order of use. All workers must make the same call.
        """
        self._kept_bytes = check_number("megabytes", megabytes, zero=True) * 2**20
        for rows in row_lists:
            _check_batch(rows)
        self._kept = [list(rows) for rows in row_lists]
        self._savings = None

    def count_examples(self, batch: Any) -> int | None:
        if isinstance(batch, Scoring):
            return batch.examples
        return len(batch) if isinstance(batch, list | tuple) else None

    def held_bytes(self, model: Any, batch: Any) -> int:
        """The most that one member's keys and values take, with the padding that a compiler needs."""
        if self.has_example_losses:
            return 0
        _check_batch(batch)
        length = max(item.length for item in self._prompts(model, batch)) + self._limit
        passes = self._trust.plain(model)
        if not isinstance(passes, Causal) or not passes.shortcuts_up_to(model, length).cache:
            return 0
        return len(batch) * static.padded_length(model, length) * cache_bytes_per_token(model, self._tokenizer)

    @torch.no_grad()
    def precompute(self, model: Any, batch: Any, occasion: Occasion) -> Any:
        _check_batch(batch)
        if not self._samples and (self.objective == "reward" or not self._reuses):
            return batch
        savings = self._savings_of(model)
        passes = self._trust.plain(model) if savings is None else savings.passes
        with _autocast(model, occasion):
            scoring: Scoring
            if self._samples:
                scoring = self._sampled(model, batch, passes, occasion)
            else:
                scoring = self._scoring(model, batch, passes)
            if savings is not None and scoring.features is None:
                scoring.features = savings.trunk.features(model, scoring.items)
            if occasion.is_probed:
                scoring.keep_rows_apart(model)
            if isinstance(scoring, ExpectedReward):
                with evaluating(model, Key(occasion.seed, Stream.HELD_OUT), model.device):
                    scoring.start_from(model)
        return scoring

    def __call__(self, model: Any, rows: Sequence[Row] | Scoring) -> Tensor:
        """One value a row."""
        if isinstance(rows, Scoring):
            return self._values(model, rows)
        _check_batch(rows)
        if self.objective != "reward":
            return self._values(model, self._scoring(model, rows, self._trust.plain(model)))
        tokens, ending = self._write(model, rows)
        rewards = [self._rewards.score(ending.texts(member), rows).totals for member in per_member(tokens)]
        return from_members(torch.tensor(rewards, dtype=torch.float64))

    @torch.no_grad()
    def generate(self, model: Any, rows: Sequence[Row]) -> list[str | None]:
        """The text after each prompt, or None where the logits were NaN. For "choice", the choice that is made.

        Texts cannot be batched, so a loss that calls this is evaluated one member at a time.
        """
        if self.objective == "choice":
            return [self._choice(model, row) for row in rows]
        return [None if text is None else str(text) for text in self._texts(model, rows)]

    def reward(self, text: str | None, row: Row) -> float:
        return self._rewards.score([text], [row]).totals[0]

    def likelihood(self, model: Any, rows: Sequence[Row]) -> Tensor:
        pairs = [self._encoding.answered(model, row) for row in rows]
        return self._values(model, Likelihood(self._trust.plain(model), pairs, model.device))

    def encode(self, model: Any, row: Row, with_answer: bool) -> tuple[list[int], list[int]]:
        """The tokens of the prompt, and of the answer with its end. It refuses what the model cannot hold."""
        if with_answer:
            return self._encoding.answered(model, row)
        return self._encoding.prompt(model, row, self._limit), []

    def _values(self, model: Any, scoring: Scoring) -> Tensor:
        if isinstance(scoring, Likelihood) and scoring.features is None:
            joined = [item.prompt + item.fed for item in scoring.items]
            if self._trust.is_static(model, max(map(len, joined))):
                return static_likelihood(model, joined, scoring.answers)
        return scoring.values(model)

    def _scoring(self, model: Any, rows: Sequence[Row], passes: Passes) -> Likelihood | Choosing:
        if self.objective == "choice":
            return choosing(passes, [self._encoding.question(model, row, self._labels) for row in rows], model.device)
        _check_writes(model)
        return Likelihood(passes, [self._encoding.answered(model, row) for row in rows], model.device)

    def _ready(self, model: Any, rows: Sequence[Row]) -> Any:
        """A `Scoring` for a measurement, which uses what is kept."""
        ready = self.precompute(model, rows, Occasion(seed=0, step=0))
        return ready if isinstance(ready, Scoring) else self._scoring(model, rows, self._trust.plain(model))

    def _choice(self, model: Any, row: Row) -> str | None:
        """None if there is a tie."""
        choices = self._encoding.choices(model, row, self._labels)
        _, wins = self._ready(model, [{**row, "answer": choice} for choice in choices]).judged(model)
        return choices[int(wins.int().argmax())] if wins.any() else None

    def _items(self, model: Any, row: Row) -> list[Item]:
        """What is read to score it. It refuses a bad row."""
        if self.objective == "choice":
            return self._encoding.question(model, row, self._labels).items()
        return [answered(*self._encoding.answered(model, row))]

    def _savings_of(self, model: Any) -> Savings | None:
        """With dropout, a frozen part gives something else each time."""
        if not self._reuses or has_dropout(model):
            return None
        if self._savings is None or not self._savings.fit(model):
            self._savings = Savings(model, self._tokenizer, self._trust.sharing(model))
            if self._savings.passes.cut is not None and self.objective != "reward":
                lists = ((item for row in rows for item in self._items(model, row)) for rows in self._kept)
                self._savings.trunk.allot(model, lists, self._kept_bytes)
        return self._savings

    def _prompts(self, model: Any, rows: Sequence[Row]) -> list[Item]:
        _check_writes(model)
        return [Item(tuple(self._encoding.prompt(model, row, self._limit))) for row in rows]

    def _ending(self, model: Any) -> Ending:
        stops = [*self._stops, *self._encoding.stops()]
        return Ending(self._tokenizer, self._encoding.ends(model), stops, self._encoding.wrapping(model))

    def _texts(self, model: Any, rows: Sequence[Row]) -> list[Written | None]:
        """Of one model. vmap refuses to read a chunk's tokens as one member's."""
        tokens, ending = self._write(model, rows)
        return ending.texts(tokens)

    def _write(self, model: Any, rows: Sequence[Row]) -> tuple[Tensor, Ending]:
        """The new tokens, [rows, count], and where they end."""
        prompts = self._prompts(model, rows)
        ending = self._ending(model)
        temperature = 0.0 if self._samples else self._temperature
        passes = self._trust.sharing(model) if self._reuses else self._trust.plain(model)
        assert isinstance(passes, Causal | Seq2Seq)
        reader = passes.reader(model, prompts, self._limit)
        longest = max(item.length for item in prompts) + self._limit
        if isinstance(reader, Reader) and self._trust.is_static(model, longest):
            tokens = static_decode(model, reader, [item.prompt for item in prompts], ending, self._limit, temperature)
        else:
            tokens = decode(reader, ending, self._limit, temperature, model.device)
        return tokens, ending

    def _sampled(self, model: Any, rows: Sequence[Row], passes: Passes, occasion: Occasion) -> ExpectedReward:
        prompts = self._prompts(model, rows)
        ending = self._ending(model)
        assert isinstance(passes, Causal | Seq2Seq)
        key = Key(occasion.seed, Stream.DATA, occasion.step, _SAMPLING)
        with evaluating(model, key, model.device), OneDnnProducts():
            sampler = Sampler(passes, model, prompts, self._samples, self._limit)
            tokens = decode(sampler, ending, self._limit, self._temperature, model.device)
        texts = ending.texts(tokens)
        rewards = self._rewards.score(texts, [row for row in rows for _ in range(self._samples)]).totals
        samples = [
            Sample(prompts[place // self._samples], (0,) if text is None else tuple(text.tokens), reward)
            for place, (text, reward) in enumerate(zip(texts, rewards, strict=True))
        ]
        return ExpectedReward(passes, sampler, samples, self._samples, self._temperature)


def _check_writes(model: Any) -> None:
    if anatomy.is_classifier(model):
        raise InputError('a classifier cannot write: use objective="choice"')
