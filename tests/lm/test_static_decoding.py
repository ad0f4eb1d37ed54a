"""What `Completions` hands to a compiler can be replayed, and gives what the uncompiled path gives."""

import copy
import zlib

import peft
import pytest
import torch
import transformers
from torch._C._functorch import is_batchedtensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import es
from es.core.members import is_compiling, per_member, repeat, repeating_with
from tests.lm.test_language import WORDS, make_tokenizer

PROMPTS = ["a", "b c d e f", "c 1 2", "f f", "3 2 1 a", "e", "d a", "1 b b"]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in zip(PROMPTS, reversed(PROMPTS), strict=True)]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
GROUPED = SIZES | {"num_key_value_heads": 1}
SETTINGS = {
    "llama": GROUPED,
    "qwen2": GROUPED,
    "mistral": GROUPED,
    "gpt_neox": SIZES,
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2},
    "gpt_neo": {"hidden_size": 16, "num_layers": 1, "num_heads": 2, "attention_types": [[["local"], 1]]},
    "bloom": {"hidden_size": 16, "n_layer": 1, "n_head": 2},
}


def make(kind, **changes):
    if kind == "lora":
        return peft.get_peft_model(make("llama"), peft.LoraConfig(task_type="CAUSAL_LM", r=2)).eval()
    shared = {"vocab_size": len(WORDS), "eos_token_id": 0, "bos_token_id": 2, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(kind, **shared, **copy.deepcopy(SETTINGS[kind]) | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


class Operations(TorchDispatchMode):
    """All that a trace would keep: each operation, its constants, and the shapes of its tensors."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in func.tags, f"{func} reads a tensor in Python"
        with torch._C.DisableTorchFunction():
            if func is torch.ops.aten.lift_fresh.default:  # a tensor that was made of Python's numbers
                self.seen.append(args[0].tolist())
            self.seen.append((func, tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype), (args, kwargs))))
            return func(*args, **(kwargs or {}))


def layout(state):
    return tuple((per_member(tensor).shape, tensor.dtype, is_batchedtensor(tensor)) for tensor in state)


class Strict:
    """A handler for `repeat`. The first two steps that it sees of each shape must do just the same."""

    def __init__(self):
        self.calls = []  # the shapes of the state, and the number of steps
        self._traced = set()

    def __call__(self, step, model, state, times, *options):
        assert step.__closure__ is None
        self.calls.append(([tuple(tensor.shape) for tensor in state], times))
        before = layout(state)
        if (step, options, before) not in self._traced:
            self._traced.add((step, options, before))
            traces = []
            for _ in range(min(times, 2)):
                with Operations() as operations:
                    state = step(model, state, *options)
                traces.append(operations.seen)
            assert traces[0] == traces[-1]
            times -= len(traces)
        for _ in range(times):
            state = step(model, state, *options)
        assert layout(state) == before
        return state

    def cache_shapes(self):
        return {shapes[-1] for shapes, _ in self.calls}


def checksum(text, row):
    return zlib.crc32(f"{row['prompt']}: {text}".encode()) % 1000


def compare(model, rows=ROWS, precision="float32", **options):
    """Asserts that both paths give the members the same losses. Returns the handler."""
    completions = es.Completions(make_tokenizer(chat=False), reward=checksum, **options)
    strategy = es.OpenES(model, population=2, sigma=0.1, maximize=True)
    population = strategy.ask()
    trainer = es.Trainer(strategy, completions, chunk_size=2, precision=precision)
    expected = trainer.evaluate(population, rows)
    assert len(set(expected.tolist())) > 1
    handler = Strict()
    with repeating_with(handler):
        found = trainer.evaluate(population, rows)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
    return handler


@pytest.fixture(autouse=True)
def stays_batched(caplog):
    """A failed assertion in the handler would otherwise only send the trainer to its slow path."""
    yield
    assert not [record.message for record in caplog.get_records("call") if record.name == "seedwise"]


def test_repeat_is_a_plain_loop_unless_a_handler_is_set():
    def double(model, state, offset):
        return [2 * state[0] + offset]

    with repeating_with(lambda *arguments: arguments):
        assert is_compiling()
        assert repeat(double, None, [1], 3, 1) == (double, None, [1], 3, 1)
    assert not is_compiling()
    assert repeat(double, None, [1], 3, 1) == [15]


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("kind", ["llama", "qwen2", "mistral", "gpt2", "gpt_neox", "lora"])
def test_the_usual_families_decode_statically(kind):
    handler = compare(make(kind), max_new_tokens=3)
    assert [times for _, times in handler.calls] == [2]


def test_the_likelihood_is_one_padded_pass():
    handler = compare(make("lora"), objective="likelihood")
    assert handler.calls == [([(8, 16), (8, 16), (8, 8), (8,)], 1)]


def test_each_member_drops_its_own_finished_rows_and_keeps_their_noise():
    model = make("llama", num_hidden_layers=1)
    model.generation_config.eos_token_id = [0, 4]
    handler = compare(model, ROWS * 2, max_new_tokens=26, temperature=2)
    assert {shape[0] for shape in handler.cache_shapes()} == {16, 4}


def test_rows_that_reach_a_stop_text_end_early():
    model = make("llama", num_hidden_layers=1)
    options = {"max_new_tokens": 42, "temperature": 2}
    stopped = compare(model, stop=["a", "b", "c", "1 2"], **options)
    assert sum(times for _, times in stopped.calls) < sum(times for _, times in compare(model, **options).calls)


def test_prompts_with_a_common_start_go_on_in_the_fixed_cache():
    rows = [row | {"prompt": f"a b c d e f 1 2 3 a b {row['prompt']}"} for row in ROWS]
    assert compare(make("llama"), rows, max_new_tokens=4).calls


def test_a_model_with_dropout_keeps_its_rows():
    model = make("gpt2", n_layer=1).train()
    model.generation_config.eos_token_id = [0, 4]
    completions = es.Completions(make_tokenizer(chat=False), max_new_tokens=26, temperature=2)
    for training, sizes in ((True, 1), (False, 2)):
        torch.manual_seed(0)
        with repeating_with(handler := Strict()):
            completions.generate(model.train(training), ROWS)
        assert len(handler.cache_shapes()) == sizes


@pytest.mark.parametrize(
    ("kind", "changes", "objective"),
    [
        ("mistral", {"sliding_window": 9}, "reward"),  # too wide for the trial to meet
        ("gpt_neo", {"window_size": 9}, "likelihood"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "reward"),  # reads its positions
        ("bloom", {}, "likelihood"),  # builds its bias from a mask of two dimensions
    ],
)
def test_other_models_keep_the_uncompiled_way(kind, changes, objective):
    rows = [{"prompt": "a b c d e f 1 2", "answer": "a b c"}, ROWS[0]]
    completions = es.Completions(make_tokenizer(chat=False), objective=objective, max_new_tokens=4)
    with repeating_with(handler := Strict()), torch.no_grad():
        completions(make(kind, **changes), rows)
    assert not handler.calls


def test_padding_stops_at_the_context_length():
    rows = [{"prompt": "a b c d e f 1 2", "answer": "a b"}, ROWS[0]]
    model = make("gpt2", n_layer=1, n_positions=11)
    assert compare(model, rows, max_new_tokens=3).cache_shapes() == {(2, 2, 11, 8)}
    assert compare(model, rows, objective="likelihood").calls[0][0][0] == (2, 11)


def test_decoding_under_autocast():
    assert compare(make("llama", num_hidden_layers=1), precision="bfloat16", max_new_tokens=3).calls


def test_a_row_whose_logits_turn_nan_has_no_text():
    model = make("gpt2")
    model.generation_config.eos_token_id = None
    tokenizer = make_tokenizer(chat=False)
    tokenizer.eos_token = None
    completions = es.Completions(tokenizer, max_new_tokens=4)
    model.transformer.wpe.weight.data[7] = torch.nan  # beyond the trial's rows
    with repeating_with(handler := Strict()):
        texts = completions.generate(model, ROWS[:2])
    assert handler.calls
    assert texts == completions.generate(model, ROWS[:2])
    assert [text is None for text in texts] == [False, True]


def test_held_bytes_is_the_size_of_one_members_cache():
    model = make("llama")
    tokenizer = make_tokenizer(chat=False)
    completions = es.Completions(tokenizer, max_new_tokens=14)
    with repeating_with(handler := Strict()):
        completions.generate(model, ROWS)
    assert handler.calls[0][0][-4:] == [(8, 1, 24, 8)] * 4
    assert completions.held_bytes(model, ROWS) == 4 * (8 * 1 * 24 * 8) * 4
    assert es.Completions(tokenizer, objective="likelihood").held_bytes(model, ROWS) == 0
