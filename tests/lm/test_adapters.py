"""--last, --lora, adapter folders, encoders and encoder-decoders, on tiny random models."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

from es import Completions, OpenES, Trainer
from es.cli import main
from es.core import checkpoint
from es.core.errors import InputError
from es.lm.settings import PromptSettings
from es.lm.task import adapters
from es.lm.task.base import load_base
from es.lm.task.rows import read_data
from es.run.weights import load_pretrained
from tests.lm.test_language import WORDS, make_model, make_tokenizer
from tests.stored.release_0_1_0 import machine
from tests.support import same

TRAIN = "train rows.jsonl --objective likelihood --batch-size 2 --max-new-tokens 1"
OPENES = "--method openes --population 4 --sigma 0.001 --lr 0.01"
TOKENS = torch.tensor([[4, 5, 6, 7]])
ADAPTER = "adapter_model.safetensors"
MODEL = "model.safetensors"


def es(words):
    return main(words.split())


def train(words):
    return es(f"{TRAIN} {OPENES} {words}")


def save(model, folder):
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def bert(kind=transformers.BertForMaskedLM, **more):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return kind(transformers.BertConfig(vocab_size=len(WORDS), **sizes, **more))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    save(make_model(), "base")
    rows = [{"prompt": f"{first} {second}", "answer": first} for first in "abcd" for second in "abc"]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def loaded(name="base", labels=None, **settings):
    return load_base(PromptSettings(model=str(Path(name).resolve()), **settings), labels)


def classifier(name, labels, **settings):
    return loaded(name, labels, objective="choice", **settings)


def trained(base):
    return {name for name, parameter in base.model.named_parameters() if parameter.requires_grad}


def same_file(first, second, name=ADAPTER):
    return Path(first, name).read_bytes() == Path(second, name).read_bytes()


def newest_checkpoint(folder):
    return checkpoint.decode(checkpoint.read(Path(folder), print))


def test_last_picks_blocks_or_an_mlp():
    everything = trained(loaded(last="all"))
    assert trained(loaded(last=1)) == {name for name in everything if ".layers.1." in name}
    assert trained(loaded(last="mlp")) == {f"model.layers.1.mlp.{part}_proj.weight" for part in ("gate", "up", "down")}
    with pytest.raises(InputError, match="--last 3 is more than the 2 blocks"):
        loaded(last=3)


def test_lora_adapts_the_linear_layers_that_last_picks_and_follows_the_seed():
    save(make_model("gpt2"), "gpt2")
    assert len(trained(loaded("gpt2", lora=2))) == 2 * 4 * 2
    names = trained(loaded("gpt2", lora=2, last="mlp"))
    assert len(names) == 4
    assert all(".h.1.mlp." in name and "lora_" in name for name in names)
    first, again, other = (
        loaded(lora=2, seed=seed).model.base_model.model.model.layers[0].mlp.up_proj.lora_A.default.weight
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_run_on_the_last_block_checkpoints_only_that_and_saves_the_whole_model(capsys):
    assert train("--model base --last 1 --steps 3 --out run") == 0
    assert newest_checkpoint("run/checkpoints")["module"] == {}
    before, after = (loaded(name).model.state_dict() for name in ("base", "run"))
    assert {name for name in before if not torch.equal(before[name], after[name])} == trained(loaded(last=1))
    capsys.readouterr()
    assert es("eval run") == 0
    assert json.loads(capsys.readouterr().out) == json.loads(Path("run/summary.json").read_text())["test"]
    assert es("replay run --out replayed") == 0
    assert same_file("run", "replayed", MODEL)
    assert train("--model base --last 1 --steps 2 --out parts") == 0
    assert es("train --resume --steps 3 --out parts") == 0
    assert same_file("run", "parts", MODEL)

    save(make_model(), "base")
    Path("parts/journal.log").unlink()  # It has a hash of the base too.
    assert es("train --resume --steps 4 --out parts") == 2
    assert "trained on other frozen weights" in capsys.readouterr().err


def test_the_library_saves_frozen_weights_unless_told_not_to():
    def trainer(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.BatchNorm1d(2))
        return Trainer(OpenES(model, population=4), lambda model, x: model(x).pow(3).mean())

    first = trainer(1)
    first.step(torch.randn(5, 2))
    first.save("whole")
    first.save("lean", frozen=False)
    assert all(name.startswith("1.") for name in newest_checkpoint("lean")["module"])
    for second, folder in ((trainer(2), "whole"), (trainer(1), "lean")):
        second.load(folder)
        assert same(second.strategy.space.module, first.strategy.space.module)
    with pytest.raises(InputError, match="other frozen weights"):
        trainer(2).load("lean")


def test_a_lora_run_saves_only_an_adapter_that_peft_and_every_command_can_use(capsys):
    assert train("--model base --lora 2 --steps 3 --out run") == 0
    assert "trying the loss" in capsys.readouterr().err
    assert not Path("run/model.safetensors").exists()
    assert all("lora_" in name for name in safetensors.torch.load_file(f"run/{ADAPTER}"))
    assert newest_checkpoint("run/checkpoints")["module"] == {}
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("run")(TOKENS).logits
    assert torch.equal(theirs, loaded("run").model(TOKENS).logits)
    assert not torch.allclose(theirs, loaded().model(TOKENS).logits)

    assert es("eval run") == 0
    assert json.loads(capsys.readouterr().out) == json.loads(Path("run/summary.json").read_text())["test"]
    assert es("replay run --out replayed") == 0
    assert same_file("run", "replayed")
    assert same_file("run", "replayed", "adapter_config.json")
    assert es("replay run --step 2 --out earlier") == 0
    assert train("--model base --lora 2 --steps 2 --out parts") == 0
    assert same_file("earlier", "parts")
    assert es("train --resume --steps 3 --out parts") == 0
    assert same_file("run", "parts")

    assert train("--model run --steps 1 --out next") == 0
    assert not same_file("run", "next")
    assert es("replay next --step 0 --out start") == 0
    assert same_file("run", "start")
    assert train("--model run --steps 1 --out run --overwrite") == 2
    assert "--overwrite would destroy" in capsys.readouterr().err


def test_overwriting_removes_a_runs_own_adapter_and_never_the_users(capsys):
    assert train("--model base --lora 2 --steps 1 --out run") == 0
    assert train("--model base --steps 1 --out run --overwrite") == 0
    assert not list(Path("run").glob("adapter*"))
    Path("run", ADAPTER).write_text("mine")
    assert train("--model base --lora 2 --steps 1 --out run --overwrite") == 2
    assert f"{ADAPTER} is not known to be a run's" in capsys.readouterr().err
    assert Path("run", ADAPTER).read_text() == "mine"


def test_an_adapter_from_peft_is_loaded_whole_or_refused():
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.5, init_lora_weights=False)).eval()
    model.save_pretrained("adapter")
    base = loaded("adapter")
    assert torch.equal(base.model(TOKENS).logits, model(TOKENS).logits)
    assert trained(base) == {name for name, _ in model.named_parameters() if "lora_" in name}
    assert trained(loaded("adapter", last=1)) == {name for name in trained(base) if ".layers.1." in name}
    with pytest.raises(InputError, match="no weights in the part that --last mlp picks"):
        loaded("adapter", last="mlp")
    with pytest.raises(InputError, match="an adapter already"):
        loaded("adapter", lora=2)

    weights = safetensors.torch.load_file(f"adapter/{ADAPTER}")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    name, _ = weights.popitem()
    for damaged in (weights, weights | {name: torch.zeros(3, 3)}):
        safetensors.torch.save_file(damaged, f"adapter/{ADAPTER}")
        with pytest.raises(InputError, match="does not fit"):
            loaded("adapter")
    shutil.rmtree("base")
    with pytest.raises(InputError, match="base, the base of"):
        loaded("adapter")
    Path("adapter", ADAPTER).unlink()
    with pytest.raises(InputError, match=f"with no {ADAPTER}"):
        loaded("adapter")


def test_an_encoder_decoder_has_lora_in_both_stacks_and_its_last_blocks_in_the_decoder():
    save(t5(), "t5")
    assert isinstance(loaded("t5").model, transformers.T5ForConditionalGeneration)
    assert {name.split(".")[2] for name in trained(loaded("t5", lora=2))} == {"encoder", "decoder"}
    assert trained(loaded("t5", last="mlp")) == {
        f"decoder.block.1.layer.2.DenseReluDense.{part}.weight" for part in ("wi", "wo")
    }


def test_an_encoder_gets_a_seeded_head_that_is_always_trained():
    save(bert(), "bert")
    with pytest.raises(InputError, match="add --objective choice"):
        loaded("bert", ["x", "y"])
    with pytest.raises(InputError, match="the same choices"):
        classifier("bert", None)
    first, again, other = (classifier("bert", ["x", "y", "z"], seed=seed, last="mlp") for seed in (1, 1, 2))
    assert first.model.config.id2label == {0: "x", 1: "y", 2: "z"}
    assert torch.equal(first.model(TOKENS).logits, again.model(TOKENS).logits)
    assert not torch.equal(first.model(TOKENS).logits, other.model(TOKENS).logits)
    mlp = [f"bert.encoder.layer.1.{part}.dense" for part in ("intermediate", "output")]
    assert {name.rpartition(".")[0] for name in trained(first)} == {*mlp, "bert.pooler.dense", "classifier"}


@pytest.mark.parametrize(
    ("own", "order", "is_kept"),
    [(["NO", "Yes"], ["no", "yes"], True), (["LABEL_0", "LABEL_1"], ["yes", "no"], True), ("ab", ["yes", "no"], False)],
)
def test_an_encoder_keeps_a_head_that_has_its_labels(own, order, is_kept):
    save(model := bert(transformers.BertForSequenceClassification, id2label=dict(enumerate(own))), "bert")
    base = classifier("bert", ["yes", "no"])
    assert list(base.model.config.id2label.values()) == base.labels == order
    assert torch.equal(base.model.classifier.weight, model.classifier.weight) == is_kept


def test_an_encoders_adapter_holds_its_head_and_labels():
    save(bert(), "bert")
    base = classifier("bert", ["x", "y", "z"], lora=2, seed=1)
    Path("adapter").mkdir()
    base.as_pretrained(list).write_companions(Path("adapter"))
    safetensors.torch.save_file(base.adapter.weights(base.model), f"adapter/{ADAPTER}")
    again = classifier("adapter", ["z", "x", "y"], seed=2)
    assert again.labels == ["x", "y", "z"]
    assert trained(again) == trained(base)
    theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained("adapter", num_labels=3)
    for model in (again.model, theirs):
        assert torch.equal(model(TOKENS).logits, base.model(TOKENS).logits)
    with pytest.raises(InputError, match="its head is for the labels"):
        classifier("adapter", ["a", "b", "c"])


@pytest.mark.parametrize(("kind", "share", "error"), [("int8", 0.33, 0.01), ("4bit", 0.15, 0.15)])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_quantized_base_is_small_close_and_batched(kind, share, error, family):
    save(make_model(family), "base")
    plain, small = (loaded(lora=2, quantize=quantize) for quantize in (None, kind))
    assert trained(small) == trained(plain)
    layers = [
        [part.base_layer for part in base.model.modules() if hasattr(part, "base_layer")] for base in (plain, small)
    ]
    for exact, rounded in zip(*layers, strict=True):
        assert 0 < (rounded.weight - exact.weight).norm() < error * exact.weight.norm()
        assert sum(part.nbytes for part in rounded.parametrizations.parameters()) < share * exact.weight.nbytes
        exact.weight.data = rounded.weight

    def losses(base):
        strategy = OpenES(base.model, population=4, sigma=0.1)
        trainer = Trainer(strategy, lambda model, tokens: model(tokens).logits.sin().sum(), chunk_size=4)
        found = trainer.evaluate(strategy.ask(), TOKENS)
        assert not trainer._notified
        return found

    torch.testing.assert_close(losses(small), losses(plain))


def test_a_run_on_a_quantized_base_resumes_and_is_evaluated(capsys):
    assert train("--model base --quantize int8") == 2
    assert "add --lora" in capsys.readouterr().err
    assert train("--model base --quantize int8 --lora 2 --steps 2 --out run") == 0
    assert train("--model base --quantize int8 --lora 2 --steps 1 --out parts") == 0
    assert es("train --resume --steps 2 --out parts") == 0
    assert same_file("run", "parts")
    assert newest_checkpoint("run/checkpoints")["module"] == {}
    capsys.readouterr()
    assert es("eval run") == 0
    assert json.loads(capsys.readouterr().out) == json.loads(Path("run/summary.json").read_text())["test"]


@pytest.mark.parametrize("flags", ["--quantize 4bit", "--quantize int8 --dtype bfloat16"])
def test_a_quantized_run_loads_and_goes_on_as_the_model_that_was_tested(flags):
    assert train(f"--model base --lora 4 --steps 1 {flags} --out run") == 0
    tested = json.loads(Path("run/summary.json").read_text())["test"]["log_likelihood"]
    rows = read_data(PromptSettings(task="rows.jsonl")).splits["test"]
    model, tokenizer = load_pretrained("run")
    assert Completions(tokenizer).likelihood(model, rows).mean().item() == pytest.approx(tested, abs=1e-5)
    if "bfloat16" not in flags:
        logits = model(TOKENS).logits
        model.merge_and_unload().save_pretrained("whole")
        torch.testing.assert_close(transformers.AutoModelForCausalLM.from_pretrained("whole")(TOKENS).logits, logits)
        assert train("--model run --steps 1 --out next") == 0
        assert json.loads(Path("next/summary.json").read_text())["before"]["test"]["log_likelihood"] == tested


@pytest.mark.parametrize("part", ["--lora 2", "--last 1"])
def test_the_best_model_loads_too(part):
    assert train(f"--model base {part} --lr 9 --steps 1 --out run") == 0
    start = loaded().model(TOKENS).logits
    assert torch.equal(load_pretrained("run", best=True)[0](TOKENS).logits, start)
    assert not torch.allclose(load_pretrained("run")[0](TOKENS).logits, start)


def test_a_stored_run_opens_with_its_own_split_and_labels(tmp_path, capsys):
    """Release 0.2.0 wrote it, with --lora and --quantize, from a file that has the labels "a" and "A"."""
    stored = Path(__file__).parents[1] / "stored"
    shutil.copytree(stored / "release_0_2_0" / "language", tmp_path, dirs_exist_ok=True)
    shutil.copytree(stored / "release_0_1_0" / "inputs" / "llama", "llama")
    machine.replace_path(Path("run"), machine.PLACEHOLDER, tmp_path)
    for file in (Path("run/adapter_config.json"), Path("run/provenance.json")):
        file.write_text(file.read_text().replace(machine.PLACEHOLDER, str(tmp_path)))
    summary = json.loads(Path("run/summary.json").read_text())

    assert es("eval run") == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(summary["test"], rel=1e-4)
    model, tokenizer = load_pretrained("run")
    rows = [{"prompt": sample["prompt"], "answer": sample["prompt"][-1]} for sample in summary["samples"]]
    values = Completions(tokenizer, objective="choice", choices=list("Aabc"))(model, rows)
    assert -values.mean().item() == pytest.approx(summary["test"]["loss"], rel=1e-4)
    assert es("replay run --out replayed") == 0
    assert same_file("run", "replayed")
    assert es("train --resume --steps 3 --out run") == 0
    resumed = json.loads(Path("run/summary.json").read_text())
    assert [sample["prompt"] for sample in resumed["samples"]] == [row["prompt"] for row in rows]


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [13, 14]},
    ],
    ids=["frozen", "adapted", "saved", "trainable"],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_brings_the_tokens_that_it_has_added(options, is_tied):
    save(make_model("llama" if is_tied else "untied"), "base")
    tokenizer, model = make_tokenizer(), transformers.AutoModelForCausalLM.from_pretrained("base")
    tokenizer.add_tokens(["<x>", "<y>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options))
    model.save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    tokens = torch.tensor([[4, 13, 14]])
    saved = None if is_tied else len(WORDS)  # PEFT does not always save the new rows of a head of its own.
    assert torch.equal(loaded("adapter").model(tokens).logits[..., :saved], model.eval()(tokens).logits[..., :saved])

    if is_tied:
        assert train("--model adapter --steps 1 --out run") == 0
        theirs = peft.AutoPeftModelForCausalLM.from_pretrained("run")(tokens).logits
        assert torch.equal(load_pretrained("run")[0](tokens).logits, theirs)
        assert not torch.equal(theirs, model(tokens).logits)


def test_an_adapter_holds_no_absolute_path_and_finds_a_base_that_has_moved_with_it(tmp_path, monkeypatch):
    Path("project").mkdir()
    Path("base").rename("project/base")
    assert train("--model project/base --lora 2 --steps 1 --out project/first") == 0
    assert train("--model project/first --steps 1 --out project/second") == 0
    for file in Path("project/second").glob("*_config.json"):
        assert str(tmp_path) not in file.read_text()
    logits = peft.AutoPeftModelForCausalLM.from_pretrained("project/second")(TOKENS).logits
    monkeypatch.chdir(Path("project").rename("moved"))
    assert torch.equal(load_pretrained("second")[0](TOKENS).logits, logits)


@pytest.mark.parametrize("flags", ["", "--lora 2"])
@pytest.mark.parametrize("make", [bert, t5])
def test_encoders_and_encoder_decoders_are_trained_saved_and_evaluated(make, flags, capsys):
    save(make(), "other")
    assert es(f"train rows.jsonl --model other --objective choice --chat off --steps 2 {flags} --out run") == 0
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["test"] != summary["before"]["test"]
    capsys.readouterr()
    assert es("eval run") == 0
    assert json.loads(capsys.readouterr().out) == summary["test"]
    model, tokenizer = load_pretrained("run")
    chosen = Completions(tokenizer, objective="choice", choices=list("abcd"), chat=False).generate(
        model, summary["samples"]
    )
    assert chosen == [sample["text"] for sample in summary["samples"]]


def test_a_chunk_adds_its_lora_in_one_trip_with_pefts_own_result(monkeypatch):
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), config).save_pretrained("adapter")
    model = loaded("adapter").model
    population = OpenES(model, population=4, sigma=0.1).ask()

    def loss(model, tokens):
        return model(input_ids=tokens).logits[:, -1, 3]

    plain = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    expected = []
    for member in population:
        plain.load_state_dict(member, strict=False)
        expected.append(loss(plain, TOKENS).item())
    sums, from_members = [], adapters.from_members
    monkeypatch.setattr(adapters, "from_members", lambda out: sums.append(len(out)) or from_members(out))
    trainer = Trainer(OpenES(model, population=4, sigma=0.1), loss, chunk_size=4)
    assert trainer.evaluate(trainer.strategy.ask(), TOKENS).tolist() == pytest.approx(expected, abs=1e-5)
    assert 4 in sums
    assert not trainer._notified
