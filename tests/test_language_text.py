"""What is scored and decoded is what the tokenizer and its chat template mean."""

import itertools

import pytest
import tokenizers
import torch
import transformers

import es
from es.errors import InputError

SPECIAL = ["</s>", "<pad>", "<user>", "<assistant>", "<eot>", "<think>", "</think>"]
PIECES = [*SPECIAL, *"▁\n:#ab24", "▁a", "▁b"]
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


def make_model(chain=()):
    """A Llama with no layers, in which each token of `chain` is followed by the next."""
    size = 2 * len(PIECES)
    config = transformers.LlamaConfig(
        vocab_size=len(PIECES), hidden_size=size, num_hidden_layers=0, num_attention_heads=1, eos_token_id=0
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
        (TURNS.replace("<eot>", "##"), "a", "4", "<user> a # # \n <assistant>", "4 # #"),
        (TURNS.replace("<eot>", ""), "a", "4", "<user> a \n <assistant>", "4 </s>"),
        (SPACED, "a", "b", "▁a :", "▁b </s>"),
    ],
)
def test_the_tokens_that_the_likelihood_scores(template, prompt, answer, read, scored):
    model = make_model()
    completions = es.Completions(make_tokenizer(template), objective="likelihood")
    row = {"prompt": prompt, "answer": answer}
    head, tail = ([PIECES.index(piece) for piece in pieces.split(" ")] for pieces in (read, scored))
    assert completions.encode(model, row, with_answer=True) == (head, tail)
    loss = model(torch.tensor([head + tail]), labels=torch.tensor([[-100] * len(head) + tail])).loss
    torch.testing.assert_close(completions(model, [row])[0], -loss)


def test_the_reward_sees_all_but_the_end_and_the_padding():
    model = make_model(["<assistant>", "<think>", "4", "<pad>", "</think>", "<eot>", "a", "</s>"])
    assert es.Completions(make_tokenizer(TURNS)).generate(model, [{"prompt": "a"}]) == ["<think>4</think>"]


def test_the_assistants_last_message_is_continued():
    model = make_model([":", "2", "4", "</s>"])
    assert es.Completions(make_tokenizer(TURNS)).generate(model, [{"prompt": BEGUN}]) == ["24"]


def test_a_message_that_the_template_would_skip_is_refused():
    template = TURNS.replace("in messages", "in messages if m.role in ('user', 'assistant')")
    with pytest.raises(InputError, match="leaves out the role 'User'"):
        es.Completions(make_tokenizer(template)).generate(
            make_model(), [{"prompt": [{"role": "User", "content": "4"}]}]
        )
