"""What is scored and decoded is what the tokenizer and its chat template mean."""

import itertools
import json

import pytest
import tokenizers
import torch
import transformers

import es
from es.cli import main
from es.core.errors import InputError
from es.lm.settings import PromptSettings
from es.lm.task.task import make_task

SPECIAL = ["</s>", "<pad>", "<user>", "<assistant>", "<eot>", "<think>", "</think>"]
PIECES = [*SPECIAL, *"▁\n:#abcdef24", "▁a", "▁b"]
TURNS = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}<eot>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SPACED = "{% for m in messages %}{{ m.content ~ ':' if m.role == 'user' else ' ' ~ m.content ~ '</s>' }}{% endfor %}"
BEGUN = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b:"}]


def make_tokenizer(template=None):
    """As SentencePiece does, it puts a space in front of a text."""
    vocabulary = {piece: number for number, piece in enumerate(PIECES)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁", "b")]))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    inner.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    inner.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="</s>", pad_token="<pad>", chat_template=template
    )


def make_model(chain=(), depth=0):
    """A Llama whose layers do next to nothing, in which each token of `chain` is followed by the next."""
    size = 2 * len(PIECES)
    config = transformers.LlamaConfig(
        vocab_size=len(PIECES),
        hidden_size=size,
        intermediate_size=4,
        num_hidden_layers=depth,
        num_attention_heads=1,
        eos_token_id=0,
    )
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    model.model.embed_tokens.weight.copy_(torch.eye(len(PIECES), size))
    for token, following in itertools.pairwise(chain):
        model.lm_head.weight[PIECES.index(following), PIECES.index(token)] = 1
    return model


@pytest.mark.parametrize(
    ("template", "prompt", "answer", "read", "scored"),
    [
        (None, "a\n", "22", "▁a \n", "2 2 </s>"),
        (None, "a:", " b", "▁a :", "▁b </s>"),
        (None, "a ", "b", "▁a ▁", "b </s>"),
        (TURNS, "a", "4 ", "<user> a <eot> \n <assistant>", "4 <eot>"),
        (TURNS, BEGUN, " 4", "<user> a <eot> \n <assistant> b :", "▁ 4 <eot>"),
        (TURNS.replace("<eot>", "##"), "a", "4", "<user> a # # \n <assistant>", "4 # # </s>"),
        (TURNS.replace("<eot>", ""), "a", "4", "<user> a \n <assistant>", "4 </s>"),
        (SPACED, "a", "b", "▁a :", "▁b </s>"),
    ],
)
def test_the_tokens_that_the_likelihood_scores(template, prompt, answer, read, scored):
    model = make_model()
    completions = es.Completions(make_tokenizer(template), objective="likelihood")
    row = {"prompt": prompt, "answer": answer}
    head, tail = ([PIECES.index(piece) for piece in pieces.split(" ")] for pieces in (read, scored))
    assert completions._encoder.answered(model, row) == (tuple(head), tuple(tail))
    loss = model(torch.tensor([head + tail]), labels=torch.tensor([[-100] * len(head) + tail])).loss
    torch.testing.assert_close(completions(model, [row])[0], -loss)


def test_the_reward_sees_all_but_the_end_and_the_padding():
    model = make_model(["<assistant>", "<think>", "4", "<pad>", "</think>", "<eot>", "a", "</s>"])
    assert es.Completions(make_tokenizer(TURNS)).generate(model, [{"prompt": "a"}]) == ["<think>4</think>"]


def test_a_turn_ends_at_the_templates_text_if_it_has_no_token():
    model = make_model(["<assistant>", "4", "#", "#"])
    assert es.Completions(make_tokenizer(TURNS.replace("<eot>", "##"))).generate(model, [{"prompt": "a"}]) == ["4"]


@pytest.mark.parametrize(
    ("flags", "written"), [([], "2 4 <eot>"), (["--lora", "1"], "2 4 <eot>"), (["--stop", "2"], "2")]
)
def test_a_saved_model_stops_where_training_did(flags, written, tmp_path):
    def new_tokens(model, **options):
        prompt = tokenizer.apply_chat_template(BEGUN[:1], add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=9, **options)[0, prompt.input_ids.shape[1] :]
        return " ".join(PIECES[token] for token in tokens)

    model, tokenizer = make_model(["<assistant>", "2", "4", "<eot>", "a", "a"], depth=1), make_tokenizer(TURNS)
    model.generation_config.suppress_tokens = [PIECES.index("2")] if flags else None
    base, rows, run = (tmp_path / name for name in ("base", "rows.jsonl", "run"))
    model.save_pretrained(base)
    tokenizer.save_pretrained(base)
    rows.write_text("".join(json.dumps({"prompt": "a" * n, "answer": "24"}) + "\n" for n in range(1, 11)))
    train = ["train", rows, "--model", base, "--steps", 1, "--population", 2, "--sigma", 1e-4, "--lr", 1e-9]
    assert main([*map(str, train), *flags, "--out", str(run)]) == 0
    assert new_tokens(es.load_pretrained(run)[0], tokenizer=tokenizer) == written
    if not flags:
        assert new_tokens(transformers.AutoModelForCausalLM.from_pretrained(run)) == written


def test_by_default_there_is_room_to_write_the_longest_answer(tmp_path):
    make_model(["<assistant>", "2", "2"]).save_pretrained(tmp_path)
    make_tokenizer(TURNS).save_pretrained(tmp_path)
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"prompt": "a" * n, "answer": "2" * 40}) + "\n" for n in range(1, 11)))
    built = make_task(PromptSettings(task=str(rows), model=str(tmp_path)))
    assert built.showing()["samples"][0]["text"].startswith("2" * 40)


def test_the_assistants_last_message_is_continued():
    model = make_model([":", "2", "4", "</s>"])
    assert es.Completions(make_tokenizer(TURNS)).generate(model, [{"prompt": BEGUN}]) == ["24"]


def test_a_message_that_the_template_would_skip_is_refused():
    template = TURNS.replace("in messages", "in messages if m.role in ('user', 'assistant')")
    with pytest.raises(InputError, match="leaves out the role 'User'"):
        es.Completions(make_tokenizer(template)).generate(
            make_model(), [{"prompt": [{"role": "User", "content": "4"}]}]
        )
