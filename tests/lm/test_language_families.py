"""The manual's table of model families. Each row is found on a tiny random model whose scores have been checked."""

import copy
from pathlib import Path

import pytest
import torch
import transformers

import es
from es.core.errors import InputError
from es.core.protocols import StepContext
from es.lm import models
from es.lm.task.base import freeze_all_but, last_layers
from tests.lm.test_language import WORDS, make_tokenizer

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
GROUPED = SIZES | {"num_key_value_heads": 1, "head_dim": 8}
HALVES = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
CAUSAL = transformers.AutoModelForCausalLM
SEQ2SEQ = transformers.AutoModelForSeq2SeqLM
ENCODER = transformers.AutoModelForSequenceClassification
LABELS = ["a", "b", "c"]
FAMILIES = {
    "Llama": (CAUSAL, "llama", GROUPED),
    "Qwen 3": (CAUSAL, "qwen3", GROUPED),
    "Mistral": (CAUSAL, "mistral", GROUPED),
    "Gemma 2": (CAUSAL, "gemma2", GROUPED),
    "Phi-3": (CAUSAL, "phi3", SIZES),
    "GPT-2": (CAUSAL, "gpt2", {"n_embd": 16, "n_layer": 2, "n_head": 2}),
    "GPT-NeoX": (CAUSAL, "gpt_neox", SIZES),
    "OPT": (CAUSAL, "opt", SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 16}),
    "BLOOM": (CAUSAL, "bloom", {"hidden_size": 16, "n_layer": 2, "n_head": 2}),
    "RWKV": (CAUSAL, "rwkv", {"hidden_size": 16, "num_hidden_layers": 2}),
    "T5": (SEQ2SEQ, "t5", {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}),
    "BART": (
        SEQ2SEQ,
        "bart",
        {"d_model": 16} | {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in HALVES.items()},
    ),
    "BERT": (ENCODER, "bert", SIZES),
    "RoBERTa": (ENCODER, "roberta", SIZES),
    "DistilBERT": (ENCODER, "distilbert", {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24}),
}
START = "a b c d e f 1 2 3 a b c d e f 1 2 3 a b c d e f 1 2 3 a b c d e f"
ROWS = [{"prompt": f"{START} {end}", "answer": end[0]} for end in ("a", "b 1 2 f", "c d")]


def make(family):
    loader, kind, sizes = FAMILIES[family]
    tokens = {"vocab_size": len(WORDS), "eos_token_id": 0, "pad_token_id": 1, "bos_token_id": 2}
    labels = {"id2label": dict(enumerate(LABELS))} if loader is ENCODER else {"decoder_start_token_id": 2}
    model = loader.from_config(transformers.AutoConfig.for_model(kind, **tokens, **labels, **sizes)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model


def alone(model, tokenizer, row):
    """The log-probability of the answer among the labels, from a plain pass."""
    tokens = torch.tensor([tokenizer.encode(row["prompt"])])
    if models.is_classifier(model):
        logits = model(input_ids=tokens).logits[0]
    else:
        more = {"decoder_input_ids": torch.tensor([[2]])} if model.config.is_encoder_decoder else {}
        logits = model(input_ids=tokens, **more).logits[0, -1, tokenizer.convert_tokens_to_ids(LABELS)]
    return logits.log_softmax(0)[LABELS.index(row["answer"])].item()


def table_row(family):
    model, tokenizer = make(family), make_tokenizer(chat=False)
    freeze_all_but(model, last_layers(model, "mlp"))
    twin = copy.deepcopy(model)
    completions = es.Completions(tokenizer, objective="choice", choices=LABELS)
    strategy = es.OpenES(model, population=2, sigma=0.3, maximize=True)
    trainer, population = es.Trainer(strategy, completions, chunk_size=2), strategy.ask()
    values = trainer.evaluate(population, ROWS).tolist()
    assert values[0] != pytest.approx(values[1], abs=1e-3)
    for value, member in zip(values, population, strict=True):
        twin.load_state_dict(member, strict=False)
        with torch.no_grad():
            assert value == pytest.approx(sum(alone(twin, tokenizer, row) for row in ROWS) / len(ROWS), abs=1e-4)

    ready = completions.precompute(model, ROWS, StepContext(0, 0))
    runner = ready.runner
    if ready.features is None:
        kept = "nothing"
    elif models.is_encoder_decoder(model):
        kept = "the encoder's output"
    else:
        kept = "the scored tokens" if ready.cut.attention else "every token"
    is_padded = FAMILIES[family][0] is not CAUSAL or runner.padding
    answers = ["yes" if answer else "no" for answer in (not trainer._notified, is_padded, runner.common_start)]
    kind = {CAUSAL: "causal", SEQ2SEQ: "encoder-decoder", ENCODER: "encoder"}[FAMILIES[family][0]]
    return f"| {' | '.join([family, kind, *answers, kept])} |"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_manual_has_the_familys_row(family):
    manual = Path(__file__).parents[2].joinpath("docs", "models.md").read_text()
    assert table_row(family) in manual.splitlines()


@pytest.mark.parametrize("family", ["T5", "BART"])
def test_an_encoder_decoder_writes_what_generate_does_and_has_its_own_loss(family):
    model, tokenizer = make(family), make_tokenizer(chat=False)
    model.generation_config.forced_eos_token_id = None
    rows = [{"prompt": "a", "answer": "a b c"}, {"prompt": "b c d e f a", "answer": "1"}]
    twin = copy.deepcopy(model)
    seen = []
    strategy = es.OpenES(model, population=2, sigma=0.3, maximize=True)
    population = strategy.ask()
    writing = es.Completions(tokenizer, reward=lambda text, _: seen.append(text) or 0, max_new_tokens=4)
    es.Trainer(strategy, writing).evaluate(population, rows)
    likelihoods = es.Trainer(strategy, es.Completions(tokenizer, objective="likelihood")).evaluate(population, rows)
    texts = []
    for value, member in zip(likelihoods.tolist(), population, strict=True):
        twin.load_state_dict(member, strict=False)
        losses = []
        for row in rows:
            prompt, answer = (torch.tensor([tokenizer.encode(row[key])]) for key in ("prompt", "answer"))
            losses.append(twin(input_ids=prompt, labels=answer).loss.item())
            new = twin.generate(input_ids=prompt, max_new_tokens=4)[0, 1:].tolist()
            texts.append(tokenizer.decode([token for token in new if token > 1]))
        assert -value == pytest.approx(sum(losses) / 2, abs=1e-4)
    assert seen[-4:] == texts


def test_a_classifier_cannot_write():
    with pytest.raises(InputError, match="a classifier cannot write"):
        es.Completions(make_tokenizer(chat=False))(make("BERT"), ROWS)
