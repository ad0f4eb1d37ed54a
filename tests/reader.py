"""A reader who follows a page of the manual from top to bottom, in the current folder."""

import os
import re
import runpy
import shlex
import sys
import tempfile
import tomllib
from pathlib import Path
from unittest import mock

from backprop_baseline import cli as baseline
from es import cli
from tests.processes import run, warmed

ROOT = Path(__file__).parent.parent
MAINS = {"es": cli.main, "backprop-baseline": baseline.main}
# Lets Open MPI start as root, on more ranks than cores, and without looking for a network.
LAUNCH_ENV = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
}
_HASTE = {"train": ["--steps=2"], "replay": ["--step=1"], "eval": ["--episodes=2"], "sweep": ["--workers=1"]}
_RECORDER = 'printf "%s\\0" "${0##*/}" "$@" > "${0%/*}/started-$$"'
_STAND_INS = {
    "es": _RECORDER,
    "backprop-baseline": _RECORDER,
    "python": _RECORDER,
    "sbatch": 'while [ "${1#--}" != "$1" ]; do shift 2; done; SLURM_JOB_ID=1 exec "$@"',
    "srun": 'shift 3; exec "$@"',
}


def blocks(page):
    """Each code block's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def shell(line, *folders):
    """Run a line in a real shell, with these folders and then our own programs first on the PATH."""
    path = os.pathsep.join([*map(str, folders), str(Path(sys.executable).parent), os.environ["PATH"]])
    result = run(["bash", "-c", f"exec env {line}"], warmed(os.environ | LAUNCH_ENV | {"PATH": path}))
    assert result.returncode == 0, f"{line}\n{result.stderr}"
    return result.stdout


def started_by(line):
    """The command that a launcher gives its workers. The launcher is real, and the workers only write it down."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for program, body in _STAND_INS.items():
            (folder / program).write_text(f"#!/bin/sh\n{body}\n")
            (folder / program).chmod(0o755)
        shell(line, folder)
        (command,) = {record.read_text() for record in folder.glob("started-*")}
    return command.split("\0")[:-1]


class Reader:
    """Training runs in this process, on one worker. A `hasty` reader also cuts every budget short."""

    def __init__(self, hasty=True):
        self.hasty = hasty
        self.variables = {"__name__": "__main__"}  # of the page's Python blocks

    def follow(self, page):
        for language, text in blocks(page):
            if language != "text":  # Such a command needs the reader's own files.
                {"python": self.python, "sh": self.sh, "toml": self.toml}[language](text)

    def python(self, text):
        """A block whose first line names a file is added to that file. Any other is run."""
        if named := re.match(r"# (\w+\.py)(, continued)?\n", text):
            with Path(named[1]).open("a") as file:
                file.write(text)
        else:
            exec(text, self.variables)

    def toml(self, text):
        Path("example.toml").write_text(text)
        is_plan = "[[" in text
        if text.startswith("# space.toml"):
            program = ["sh", "-c", "echo $1", *(f"{{{name}}}" for name in tomllib.loads(text))]
            self.command(["es", "minimize", "example.toml", "--out=tuned", "--max-evaluations=9", "--", *program])
        elif is_plan:
            self.command(["es", "sweep", "example.toml", "--out", "planned", "--dry-run"])
        else:
            self.command(["es", "train", "--config", "example.toml"])

    def sh(self, text):
        for line in text.replace("\\\n", "").splitlines():
            words = shlex.split(line, comments=True)
            if words[0] == "make":  # Its targets install packages, and one runs these tests.
                shell(f"make --dry-run --directory {shlex.quote(str(ROOT))} {words[1]}")
            elif words[0] in (*MAINS, "python"):
                self.command(words)
            else:
                self.launch(line)

    def launch(self, line):
        self.command(started_by(line))

    def command(self, words):
        program, *arguments = words
        if program == "python":
            self._script(arguments)
            return
        if arguments[0] == "train":
            arguments.append("--workers=1")
        if self.hasty:
            arguments += _HASTE.get(arguments[0], [])
        assert MAINS[program](arguments) == 0, shlex.join(words)

    def _script(self, arguments):
        if arguments[0] == "-m":
            with mock.patch.object(sys, "argv", arguments[1:]):
                runpy.run_module(arguments[1], run_name="__main__")
        else:
            with mock.patch.object(sys, "argv", arguments):
                runpy.run_path(arguments[0], run_name="__main__")
