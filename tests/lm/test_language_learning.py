"""Choices, shared samples, the work that is done only once, and auto."""

import copy
import itertools
import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import es
from es.cli import main
from es.core.errors import InputError
from es.core.protocols import StepContext
from es.lm import scoring
from es.lm.task.base import freeze_all_but, last_layers
from tests.lm.test_language import WORDS, make_model, make_tokenizer
from tests.processes import python

START = "a b c d e f 1 2 3 a b c"
ENDS = [" ".join(words) for count in (1, 2, 3) for words in itertools.product("abcd", repeat=count)]
ROWS = [{"prompt": f"{START} {end}", "answer": "1" if end[-1] in "ab" else "2 3"} for end in ENDS]
SOME = ROWS[::11]
NOW = StepContext(seed=0, step=0)


def partly_frozen(part="mlp"):
    model = make_model()
    if part != "all":
        freeze_all_but(model, last_layers(model, part))
    return model


def completions(**options):
    return es.Completions(make_tokenizer(chat=False), **options)


@torch.no_grad()
def log_probabilities(model, text):
    """Of the token after the text."""
    return model(torch.tensor([[WORDS.index(word) for word in text.split()]])).logits[0, -1].log_softmax(0)


def first_block_tokens(model, work):
    """How many tokens go through the first block while `work` runs."""
    counts = []
    layer = model.model.layers[0].mlp
    with layer.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[:2].numel())):
        work()
    return sum(counts)


def test_labels_are_scored_where_they_part():
    model, labels = make_model(), ["1", "2 3", "2 a", "2"]

    def among(text, right, rivals):
        scores = log_probabilities(model, text)[[WORDS.index(word) for word in rivals]]
        return scores.log_softmax(0)[rivals.index(right)].item()

    expected = [
        among("b c", "1", ["1", "2"]),
        among("b c", "2", ["1", "2"]) + among("b c 2", "3", ["3", "a", "<end>"]),
        among("b c", "2", ["1", "2"]) + among("b c 2", "a", ["3", "a", "<end>"]),
        among("b c", "2", ["1", "2"]) + among("b c 2", "<end>", ["3", "a", "<end>"]),
    ]
    choice = completions(objective="choice", choices=labels)
    rows = [{"prompt": "b c", "answer": label} for label in labels]
    assert choice(model, rows).tolist() == pytest.approx(expected, abs=1e-5)
    assert np.exp(expected).sum() == pytest.approx(1)
    assert first_block_tokens(model, lambda: choice(model, rows[:1])) == 2


def test_a_rows_own_choices_compete_by_their_likelihoods():
    model = make_model()
    rows = [
        {"prompt": "a", "choices": ["b c", "d", "e f 1"], "answer": "d"},
        {"prompt": "c d e", "choices": ["1", "2"], "answer": 1},
    ]

    def likelihood(prompt, text):
        words = text.split()
        steps = enumerate(words)
        return sum(log_probabilities(model, " ".join([prompt, *words[:n]]))[WORDS.index(word)] for n, word in steps)

    scores = [torch.stack([likelihood(row["prompt"], text) for text in row["choices"]]).log_softmax(0) for row in rows]
    choice = completions(objective="choice")
    assert choice(model, rows).tolist() == pytest.approx([scores[0][1].item(), scores[1][0].item()], abs=1e-5)
    best = [row["choices"][found.argmax()] for row, found in zip(rows, scores, strict=True)]
    assert choice.generate(model, rows) == best


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": "a"}, 'needs "choices" in every row'),
        ({"answer": "c", "choices": ["a", "b"]}, "is not one of"),
        ({"answer": "x", "choices": ["x", "y"]}, "cannot tell the choice 'x' from 'y'"),
    ],
)
def test_a_choice_that_cannot_be_scored_is_refused(row, message):
    with pytest.raises(InputError, match=message):
        completions(objective="choice")(make_model(), [{"prompt": "a"} | row])


@pytest.mark.parametrize("part", ["mlp", 1, "all"])
@pytest.mark.parametrize("objective", ["choice", "likelihood", "reward"])
def test_reuse_changes_no_members_value_and_reads_fewer_tokens(part, objective):
    model = partly_frozen(part)
    strategy = es.OpenES(model, population=4, sigma=0.1, maximize=True)
    population = strategy.ask()
    options = {"choice": {"choices": ["1", "2 3", "2 a"]}, "reward": {"reward": lambda text, _: len(set(text))}}
    values, tokens = [], []
    for reuse in (True, False):
        loss = completions(objective=objective, reuse=reuse, max_new_tokens=3, **options.get(objective, {}))
        trainer = es.Trainer(strategy, loss, chunk_size=2)
        values.append(trainer.evaluate(population, SOME))
        tokens.append(first_block_tokens(model, lambda trainer=trainer: trainer.evaluate(population, SOME)))
        assert not trainer._notified
    torch.testing.assert_close(*values, rtol=0, atol=1e-5)
    assert tokens[0] < tokens[1] / (2 if part == "all" or objective == "reward" else 4)


def test_kept_rows_are_read_once_within_the_budget_and_again_if_the_frozen_weights_change():
    model, choice = partly_frozen(), completions(objective="choice", choices=["1", "2 3"])

    def tokens_read():
        return first_block_tokens(model, lambda: choice.precompute(model, SOME, NOW))

    choice.keep(ROWS, megabytes=0)
    assert tokens_read() > tokens_read() == tokens_read() > 0  # The first time includes the trial.
    choice.keep(ROWS)
    assert tokens_read() > tokens_read() == 0
    with torch.no_grad():
        model.model.embed_tokens.weight.mul_(2)
    torch.testing.assert_close(choice(model, choice.precompute(model, SOME, NOW)), choice(model, SOME))
    model.train()
    assert choice.precompute(model, SOME, NOW).features is None, "dropout must be drawn anew"


@pytest.mark.parametrize("part", ["mlp", 1, "all"])
def test_shared_samples_estimate_the_gradient_of_the_log_of_the_chance_of_success(part):
    model = partly_frozen(part)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def probabilities(*words):
        return model(torch.tensor([[WORDS.index(word) for word in words]])).logits[0, -1].div(1.5).softmax(0)

    first = probabilities("a", "b")
    exact = sum(first[WORDS.index(word)] * probabilities("a", "b", word)[4:7].sum() for word in "def123")
    sampled = completions(
        reward=lambda text, _: len(text) == 3 and text[0] in "def123" and text[2] in "abc",
        samples=4000,
        max_new_tokens=2,
        temperature=1.5,
    )
    estimate = sampled(model, sampled.precompute(model, [{"prompt": "a b"}], NOW)).mean()
    assert estimate.item() == pytest.approx(exact.item(), abs=0.02)
    found, expected = (
        torch.cat([part.flatten() for part in torch.autograd.grad(value, trained)]) for value in (estimate, exact.log())
    )
    assert (found - expected).norm() < 0.25 * expected.norm()


def test_a_rare_success_weighs_more_whatever_the_rewards_origin_and_unit():
    def advantages(*rewards):
        return scoring.advantages(rewards, 4)

    assert advantages(1, 0, 0, 0, 1, 1, 0, 0) == [3, -1, -1, -1, 1, 1, -1, -1]
    assert advantages(-5, -7, -7, -7) == [6, -2, -2, -2]
    assert advantages(2, 2, 2, 2, np.nan, 1, 0, 0) == [0] * 8


@pytest.mark.parametrize("strategy", [es.OpenES, es.ActivityES])
def test_a_run_of_ties_gets_a_warning(strategy):
    options = {"samples": 2} if strategy is es.ActivityES else {}
    loss = completions(reward=lambda *_: 1, max_new_tokens=1, **options)
    trainer = es.Trainer(strategy(partly_frozen(), maximize=True), loss)
    for step in range(3):
        assert not trainer._notified, step
        trainer.step(ROWS[:2])
    assert "all members have tied for 3 steps" in "".join(trainer._notified)


@pytest.fixture
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_model().save_pretrained("base")
    make_tokenizer(chat=False).save_pretrained("base")
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))


def train(words):
    return main(f"train rows.jsonl --model base {words}".split())


def read(run, name):
    text = Path(run, name).read_text()
    return tomllib.loads(text) if name.endswith("toml") else json.loads(text)


@pytest.mark.usefixtures("_files")
@pytest.mark.parametrize(
    ("flags", "method", "metric"),
    [
        ("--objective choice --steps 60", "activity", "accuracy"),
        ("--objective choice --steps 45 --lora 2", "openes", "accuracy"),
        ("--samples 8 --steps 60 --max-new-tokens 1 --reward mine.py:first", "activity", "reward"),
    ],
)
def test_the_defaults_learn_and_auto_says_and_records_its_choice(flags, method, metric, capsys):
    Path("mine.py").write_text("def first(text, row):\n    return text == row['answer'][0]\n")
    assert train(f"{flags} --out run") == 0
    config, summary = read("run", "config.toml"), read("run", "summary.json")
    assert config["method"] == method
    assert f"auto chose sigma {config['sigma']:g} and lr {config['lr']:g}" in capsys.readouterr().err
    assert summary["test"][metric] >= summary["before"]["test"][metric] + 0.2
    rows = summary["by_frequency"]
    overall = np.average([row["accuracy"] for row in rows], weights=[row["tested"] for row in rows])
    assert overall == pytest.approx(summary["test"][metric])
    assert main(["eval", "run"]) == 0
    assert json.loads(capsys.readouterr().out) == summary["test"]


@pytest.mark.usefixtures("_files")
@pytest.mark.parametrize("flags", ["--objective choice --cache-mb 0.005", "--samples 4 --max-new-tokens 2"])
def test_a_resumed_run_on_two_workers_has_the_bits_of_a_whole_one(flags):
    flags = f"{flags} --batch-size 16 --lr-schedule constant --lr auto --threads 1"
    assert train(f"{flags} --steps 8 --out whole") == 0
    assert train(f"{flags} --steps 3 --out parts") == 0
    again = f"train rows.jsonl --model base {flags} --steps 8 --out parts --resume --workers 2"
    result = python("-m", "es", *again.split())
    assert result.returncode == 0, result.stderr
    assert len({Path(run, "model.safetensors").read_bytes() for run in ("whole", "parts", "base")}) == 2


@pytest.mark.usefixtures("_files")
def test_the_released_defaults_stay_and_auto_is_refused_where_it_has_no_meaning(capsys):
    assert train("--objective likelihood --max-new-tokens 1 --steps 1 --out run") == 0
    config = read("run", "config.toml")
    assert (config["method"], config["sigma"], config["lr"], "last" in config) == ("openes", 1e-3, 5e-7, False)
    assert train("--method snes --sigma auto") == 2
    assert "auto is for --method openes and activity" in capsys.readouterr().err


def test_a_copy_of_the_objective_scores_alike():
    model, choice = partly_frozen(), completions(objective="choice", choices=["1", "2 3"])
    choice.keep(ROWS)
    expected = choice(model, choice.precompute(model, SOME, NOW))
    model, choice = copy.deepcopy((model, choice))
    assert torch.equal(choice(model, choice.precompute(model, SOME, NOW)), expected)
