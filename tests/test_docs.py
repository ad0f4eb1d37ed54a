"""The manual's examples and links."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from processes import python

from backprop_baseline import cli as baseline
from es import cli
from es.run import command_line

ROOT = Path(__file__).parent.parent
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MAINS = {"es": cli.main, "backprop-baseline": baseline.main}


def blocks(language, texts=None):
    return re.findall(rf"```{language}\n(.*?)```", "".join(texts or PAGES.values()), re.DOTALL)


COMMANDS = re.findall(r"(?:^| )((?:es|backprop-baseline) .*)", "".join(blocks("sh")).replace("\\\n", ""), re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in PAGES[page]], ids=lambda page: page.name)
def test_the_python_examples_run(tmp_path, page):
    (tmp_path / "example.py").write_text("\n".join(blocks("python", [PAGES[page]])))
    result = python("example.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("command", sorted(set(COMMANDS)))
def test_the_commands_run_briefly_or_if_they_need_the_readers_files_parse(tmp_path, monkeypatch, command):
    program, *arguments = shlex.split(command, comments=True)
    monkeypatch.chdir(tmp_path)
    if arguments[:2] in (["train", "digits"], ["train", "gym:CartPole-v1"]) and "mine.safetensors" not in command:
        assert MAINS[program]([*arguments, "--steps=2", "--workers=1"]) == 0
    else:
        parse = command_line.parse
        monkeypatch.setattr(command_line, "parse", lambda *given: sys.exit(parse(*given).command))
        with pytest.raises(SystemExit, match=arguments[0]):
            MAINS[program](arguments)


@pytest.mark.parametrize("text", blocks("toml"), ids=lambda text: "plan" if "[[" in text else "config")
def test_the_toml_examples_are_valid(tmp_path, text):
    (file := tmp_path / "example.toml").write_text(text)
    command = ["sweep", str(file), "--dry-run"] if "[[" in text else ["train", "--config", str(file), "--steps=1"]
    assert cli.main([*command, "--out", str(tmp_path / "out")]) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", PAGES[page]):
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]
