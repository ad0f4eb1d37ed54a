"""The manual's code blocks run, and do what their pages say. Its links and paths lead somewhere."""

import json
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import backprop_baseline
import es
from es.distributed.mpi.launch import Stopper
from tests.reader import ROOT, Reader, blocks, shell
from tests.support import classification, cross_entropy, mlp, same

DOCS = ROOT / "docs"
README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", ROOT / "examples" / "README.md", *sorted(DOCS.rglob("*.md"))]
WITH_OWN_TESTS = {"README", "tutorial", "extending", "language", "dialogues", "learned", "sweeps"}


@pytest.fixture(autouse=True)
def readers_folder(tmp_path, monkeypatch):
    """An empty folder, with small stand-ins for the files that the manual takes the reader to have."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("launch").symlink_to(ROOT / "launch")
    Path("hosts.txt").write_text("localhost slots=2\n")
    Path("book.txt").write_text("The quick brown fox jumps over the lazy dog.\n" * 100)
    for name in ("houses.csv", "new-houses.csv"):
        Path(name).write_text("area,price\n" + "".join(f"{area},{3 * area}\n" for area in range(50, 70)))
    for number in range(12):
        Path("photos", str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), number).save(f"photos/{number % 2}/{number}.png")
    Path("script.py").write_text("import es\nassert es.minimize(sum, [1.0, 1.0], max_evaluations=20).fun < 2\n")
    yield
    sys.modules.pop("problem", None)


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page.stem not in WITH_OWN_TESTS], ids=lambda page: page.stem
)
def test_the_code_blocks_run(page, traced_only):
    Reader().follow(page)


def test_the_readme_prints_what_it_shows_and_compares_both_trainers(capsys):
    Reader().follow(README)
    words, percent = re.fullmatch(r"(.*: )(\d+)%\n", dict(blocks(README))["text"]).groups()
    printed = re.match(rf"{words}(\d+)%\n", capsys.readouterr().out)
    assert int(printed[1]) == pytest.approx(int(percent), abs=2)  # Rounding differs between processors.
    assert len(list(Path("runs").glob("*/summary.json"))) == 2
    assert Path("runs/report.html").is_file()


def test_the_tutorial_learns_and_two_workers_resume_it_to_the_same_bits(capsys):
    reader = Reader(hasty=False)
    reader.launch = lambda line: print(shell(line))
    reader.follow(DOCS / "tutorial.md")
    output = capsys.readouterr().out
    assert re.findall(r"generation (\d+): .*workers 2", output) == ["40", "50", "60"]
    assert same(runpy.run_path("train.py")["model"], torch.load("screener.pt"))

    cost = float(re.search(r"cost per test case: (.*)", output)[1])
    cost_without_a_model = float(re.search(r"always raising the alarm: (.*)", output)[1])
    assert cost < cost_without_a_model / 3
    assert summary("runs/screening")["steps"] == 60
    assert summary("runs/screening")["test"]["loss"] < cost_without_a_model / 3


def test_the_extensions_learn():
    Reader(hasty=False).follow(DOCS / "extending.md")  # The strategy and the objective assert their own results.
    assert summary("runs/shop")["test"]["reward"] > 8.5  # No order that ignores the forecast earns 8.


@pytest.mark.parametrize("bounds", [{}, {"lower": -1, "upper": 1}], ids=["free", "bounded"])
def test_the_example_strategy_resumes_exactly_and_only_thanks_to_its_declared_state(bounds):
    reader = Reader()
    reader.python(blocks(DOCS / "extending.md")[0][1])
    elite = reader.variables["EliteES"]

    class Forgetful(es.GaussianStrategy):
        _begin = elite._begin
        _adapt = elite._adapt

    def resumes_exactly(kind):
        first = es.Trainer(kind(mlp(), population=16, seed=3, **bounds), cross_entropy)
        for step in range(4):
            first.step(classification(step))
        first.save(kind.__name__)
        second = es.Trainer(kind(mlp(), population=16, **bounds), cross_entropy)
        second.load(kind.__name__)
        for step in range(4, 8):
            first.step(classification(step))
            second.step(classification(step))
        return torch.equal(first.strategy.mean, second.strategy.mean)

    assert resumes_exactly(elite)
    assert not resumes_exactly(Forgetful)


def test_the_language_pages_run_on_a_tiny_model():
    import tokenizers
    import transformers

    words = ["<end>", "<unknown>", *map(str, range(51))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unknown>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    config = transformers.GPT2Config(vocab_size=len(words), n_embd=8, n_layer=1, n_head=1, n_positions=128)
    config.update({"bos_token_id": 0, "eos_token_id": 0})
    folder = "HuggingFaceTB/SmolLM2-135M-Instruct"  # A folder of this name is taken before the hub's model.
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>").save_pretrained(folder)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)

    reader = Reader()
    reader.follow(DOCS / "language.md")
    assert summary("runs/sums")["evaluations"] == 2 * 16
    assert [type(text) for text in reader.variables["texts"]] == [str]
    assert set(reader.variables["chosen"]) <= {"4", "5"}
    reader.follow(DOCS / "dialogues.md")
    assert summary("runs/guessing")["evaluations"] == 2 * 16
    assert summary("runs/guessing-grpo")["steps"] == 2


def test_the_learned_page_runs_with_a_short_meta_training():
    reader = Reader()
    launch = reader.launch
    reader.launch = lambda line: launch(f"{line} --generations 1 --uncompiled")
    reader.follow(DOCS / "learned.md")
    assert any("mine.safetensors" in config.read_text() for config in Path("runs").glob("*/config.toml"))


def test_the_sweeps_page_runs(monkeypatch):
    def start_here(self, command, **options):
        package, *arguments = command[command.index("-m") + 1 :]
        reader.command([package.replace("_", "-"), *arguments, "--model=linear"])
        return SimpleNamespace(wait=lambda: 0)

    reader = Reader()
    monkeypatch.setattr(Stopper, "start", start_here)
    Path("fashion-mnist").mkdir()
    Path("srun").touch(0o755)  # A dry run looks for its launcher, and does not start it.
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    reader.follow(DOCS / "sweeps.md")
    assert Path("runs/quick/report.html").is_file()
    assert not Path("runs/full").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    for path in re.findall(r"`((?:es|tests|backprop_baseline)/[\w/.]*)`", text):
        assert (ROOT / path).exists(), path
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text):
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_links_to_every_page():
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in README.read_text()] == []


def test_the_api_reference_has_every_public_name():
    names = {f"{package.__name__}.{name}" for package in (es, backprop_baseline) for name in package.__all__}
    reference = "".join(page.read_text() for page in (DOCS / "api").iterdir())
    assert names - set(re.findall(r"^\.\. auto\w+:: (\S+)", reference, re.MULTILINE)) == set()
    assert names - set(re.findall(r"`([\w.]+)`", (DOCS / "api.md").read_text())) == set()
