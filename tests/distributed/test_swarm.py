"""A host in this process, and volunteers in their own, on loopback."""

import contextlib
import json
import os
import re
import runpy
import signal
import stat
import subprocess
import sys
import time

import pytest
from torch.utils.data import DataLoader

import es
from es.cli import main
from es.distributed.swarm import audit, network
from es.distributed.swarm.peers import Credit, Volunteer
from es.run.hosting import HostingLearner
from tests.processes import PROGRAMS, TIMEOUT, warmed
from tests.support import same

SHARED = runpy.run_path(str(PROGRAMS / "swarm.py"))
ADDRESS = "127.0.0.1:0"


@pytest.fixture
def start():
    """Starts Python, and ends it with the test."""
    with contextlib.ExitStack() as stack:

        def started(*arguments):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            job = subprocess.Popen([sys.executable, *map(str, arguments)], env=warmed(os.environ), **pipes)
            stack.callback(job.wait, TIMEOUT)
            stack.callback(job.kill)
            return job

        yield started


@pytest.fixture
def punctual(monkeypatch):
    """However busy the machine is, volunteers count as quick, and are waited for a while."""
    monkeypatch.setattr(Volunteer, "seconds_for", lambda _, jobs: 1e-3 * jobs)
    monkeypatch.setattr("es.distributed.swarm.round._SLACK", 300)


def ending(job):
    out, err = job.communicate(timeout=TIMEOUT)
    return job.returncode, out + err


def slow_loss(model, batch):
    """So that volunteers are worth having."""
    time.sleep(0.005)
    return SHARED["loss"](model, batch)


def until(condition, action=lambda: time.sleep(0.02)):
    deadline = time.monotonic() + TIMEOUT / 2
    while not condition():
        assert time.monotonic() < deadline
        action()


def step(trainer, generation):
    if hasattr(trainer.strategy, "lr"):
        trainer.strategy.lr = 0.02 / (1 + generation % 3)
    return trainer.step(SHARED["batch"](generation))


class Host:
    def __init__(self, swarm, method="OpenES"):
        self.swarm, self.method = swarm, method
        self.trainer = es.Trainer(SHARED["strategy"](method), slow_loss, comm=swarm, chunk_size=2)
        self.longest = 0

    def step(self):
        generation = self.trainer.strategy.generation
        report = step(self.trainer, generation)
        assert report.step == generation + 1
        self.longest = max(self.longest, report.seconds["gather"])

    def credit(self, name):
        return next((one for one in self.swarm.volunteers if one["name"] == name), {"chunks": 0, "evicted": False})

    def has_the_bits_of_one_worker(self):
        alone = es.Trainer(SHARED["strategy"](self.method), SHARED["loss"], chunk_size=2)
        for generation in range(self.trainer.strategy.generation):
            step(alone, generation)
        return same(alone.strategy.space.module, self.trainer.strategy.space.module)


@pytest.mark.parametrize(("method", "conduct"), [("OpenES", "honest"), ("SepCMAES", "unseeded")])
def test_a_volunteer_catches_up_helps_and_exits_with_the_run(tmp_path, start, punctual, method, conduct):
    with es.Swarm(ADDRESS, tmp_path / "invitation") as swarm:
        host = Host(swarm, method)
        host.step()
        job = start(PROGRAMS / "swarm.py", tmp_path / "invitation", method, conduct)
        until(lambda: host.credit(conduct)["chunks"] > 30, host.step)
        (credit,) = swarm.peers.saved_credits().values()
    assert credit["agreed"] < credit["returned"], "none of its returns was used"
    assert ending(job)[0] == 0
    assert host.has_the_bits_of_one_worker()
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}


def test_volunteers_that_lie_sleep_or_die_change_no_bit(tmp_path, start, punctual, caplog):
    with es.Swarm(ADDRESS, tmp_path / "invitation") as swarm:
        host = Host(swarm)
        path, turning = tmp_path / "invitation", ("turns", "sleeps", "dies")
        invitations = dict.fromkeys(turning, path) | dict.fromkeys(["lies", "other data"], path.read_text().strip())
        jobs = {name: start(PROGRAMS / "swarm.py", given, "OpenES", name) for name, given in invitations.items()}
        until(lambda: all(host.credit(name)["chunks"] for name in turning), host.step)
        (tmp_path / "cheat").touch()
        until(lambda: [job.poll() for job in jobs.values()].count(None) == 1, host.step)
        for _ in range(3):
            host.step()
    assert (host.credit("lies")["evicted"], host.credit("lies")["chunks"]) == (True, 0)
    assert (host.credit("turns")["evicted"], host.credit("turns")["chunks"] > 0) == (True, True)
    assert (host.credit("sleeps")["evicted"], host.credit("dies")["evicted"]) == (False, False)
    assert "wrong beyond rounding" in ending(jobs["lies"])[1]
    assert "is not the host's: both need the same data" in ending(jobs["other data"])[1]
    assert caplog.text.count("is evicted") == 2
    assert host.longest < 10  # The sleeper would have kept it for 600 s.
    assert host.has_the_bits_of_one_worker()


@pytest.fixture
def audits(monkeypatch, punctual):
    """The share of chunks that the host checks once a volunteer is trusted. It is 0 until a test sets it."""
    share = [0]
    monkeypatch.setattr(Credit, "audit_share", lambda *_: share[0])
    monkeypatch.setattr(audit, "SAVE_EVERY", 3)
    return share


def lies_used(log, generation):
    """Whether every volunteer's returns have been used unchecked since a little after this generation."""
    return min(log.last_used.values(), default=0) > generation + 4


@pytest.mark.parametrize("fate", ["is audited", "leaves", "stays to the end"])
def test_the_steps_that_rested_on_a_liar_are_redone(tmp_path, start, audits, caplog, fate):
    batches = SHARED["batch"] if fate == "leaves" else None
    with es.Swarm(ADDRESS, tmp_path / "invitation", batches=batches) as swarm:
        host = Host(swarm)
        strategy = host.trainer.strategy
        liar = start(PROGRAMS / "swarm.py", tmp_path / "invitation", "OpenES", "cheats")
        honest = start(PROGRAMS / "swarm.py", tmp_path / "invitation", "OpenES", "honest")
        until(lambda: len(swarm.log.last_used) == 2, host.step)
        (tmp_path / "cheat").touch()
        turned = strategy.generation
        until(lambda: lies_used(swarm.log, turned), host.step)
        assert not host.has_the_bits_of_one_worker()
        if fate == "leaves":
            liar.kill()
        if fate != "stays to the end":
            audits[0] = fate == "is audited"
            until(lambda: "is redone" in caplog.text, host.step)
        end = strategy.generation
    assert (host.credit("cheats")["evicted"], strategy.generation) == (True, end)
    assert int(re.search(r"step (\d+) rested on wrong returns", caplog.text)[1]) > turned
    assert host.has_the_bits_of_one_worker()
    assert ending(honest) == (0, f"{es.core.batches.fingerprint(strategy.space.module.state_dict())}\n")


@pytest.mark.parametrize("has_folder", [False, True])
def test_nothing_that_fit_leaves_rests_on_a_liar(tmp_path, start, audits, caplog, has_folder):
    def fit(loss, comm, out):
        model = SHARED["strategy"]("OpenES").space.module
        data = DataLoader([SHARED["batch"](generation) for generation in range(30)], None)
        options = {"chunk_size": 2, "population": 16, "sigma": 0.01, "lr": 0.01, "progress": "none", "comm": comm}
        options |= {"validation": SHARED["batch"](0), "validate_every": 5, "out": out if has_folder else None}
        best = es.fit(model, loss, data, steps=30, **options)["best"]
        journal = has_folder and (out / "journal.log").read_bytes()
        metrics = [(row["step"], row["loss"], row.get("validation")) for row in rows(out)]
        return best, es.core.batches.fingerprint(model.state_dict()), metrics, journal

    def hosts_loss(model, batch):
        if swarm.log is not None and swarm.log.last_used:
            (tmp_path / "cheat").touch()
        elif swarm.log is not None and swarm.peers.trainer.strategy.generation and not swarm.volunteers:
            time.sleep(0.3)  # for the volunteer to come
        return slow_loss(model, batch)

    with es.Swarm(ADDRESS, tmp_path / "invitation") as swarm:
        start(PROGRAMS / "swarm.py", tmp_path / "invitation", "OpenES", "cheats")
        found = fit(hosts_loss, swarm, tmp_path / "helped")
    assert found == fit(SHARED["loss"], "local", tmp_path / "alone")
    assert "rested on wrong returns" in caplog.text


def test_an_honest_volunteer_is_not_blamed_when_the_host_has_changed(tmp_path, start, audits, caplog):
    with es.Swarm(ADDRESS, tmp_path / "invitation") as swarm:
        host = Host(swarm)
        start(PROGRAMS / "swarm.py", tmp_path / "invitation", "OpenES", "honest")
        until(lambda: swarm.log.last_used, host.step)
        host.trainer.strategy.space.module.eval()
    assert "cannot be checked" in caplog.text
    assert not host.credit("honest")["evicted"]
    assert host.has_the_bits_of_one_worker()


def test_a_replaced_invitation_shuts_out_the_old_one(tmp_path, start):
    path = tmp_path / "invitation"
    with es.Swarm(ADDRESS, path) as swarm:
        host, old = Host(swarm), path.read_text()
        job = start(PROGRAMS / "swarm.py", path, "OpenES", "early")
        until(lambda: host.credit("early")["chunks"], host.step)
        path.unlink()
        until(lambda: job.poll() is not None and path.exists(), host.step)
        assert "the invitation has been replaced" in ending(job)[1]
        with pytest.raises(es.InputError, match="does not take this invitation"):
            es.volunteer(old, SHARED["strategy"]("OpenES"), SHARED["loss"], SHARED["batch"])
        start(PROGRAMS / "swarm.py", path, "OpenES", "late")
        until(lambda: host.credit("late")["chunks"], host.step)


TASK = """
import time, torch, es

def loss(model, x):
    time.sleep(0.005)
    return model(x).square().mean()

task = es.Task(model=torch.nn.Linear(4, 2), batch=lambda step, size: torch.randn(size, 4), loss=loss)
"""


def rows(folder):
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def test_the_commands_survive_a_killed_host_and_credit_a_name_as_text(tmp_path, start):
    for copy in ("task.py", "mine.py"):
        (tmp_path / copy).write_text(TASK)
    out, name = tmp_path / "run", "<b>=1+1</b>"
    flags = ["train", f"{tmp_path}/task.py:task", "--population=16", "--chunk-size=2", "--lr-schedule=constant"]
    flags += ["--threads=1"]
    host = start("-m", "es", *flags, "--steps=100000", "--listen", ADDRESS, "--out", out)
    until(lambda: (out / "invitation").exists() or host.poll())
    without_a_copy = start("-m", "es", "join", out / "invitation")
    helper = start("-m", "es", "join", out / "invitation", "--data", tmp_path / "mine.py:task", "--name", name)
    assert ending(without_a_copy) == (
        2,
        "es: error: the run reads 'task.py:task': name your own copy with --data, once for each\n",
    )
    until(lambda: any(row["workers"] == 2 for row in rows(out)))
    host.kill()
    host.wait(TIMEOUT)

    before = len(rows(out))
    host = start("-m", "es", "train", "--resume", "--out", out)
    until(lambda: any(row["workers"] == 2 for row in rows(out)[before:]))
    host.send_signal(signal.SIGTERM)
    assert (ending(host)[0], helper.poll()) == (130, None)
    steps = len(rows(out))
    host = start("-m", "es", "train", "--resume", "--out", out, f"--steps={steps + 40}")
    assert (ending(host)[0], ending(helper)[0]) == (0, 0)

    (credit,) = json.loads((out / "summary.json").read_text())["volunteers"]
    assert (credit["name"], credit["chunks"] > 0) == (name, True)
    (tmp_path / "task.py").write_text(TASK.replace("time.sleep(0.005)", ""))
    assert main([*flags, f"--steps={steps + 40}", f"--out={tmp_path / 'alone'}"]) == 0
    assert (out / "model.safetensors").read_bytes() == (tmp_path / "alone/model.safetensors").read_bytes()
    assert main(["report", str(out), "--out", str(tmp_path / "report.html")]) == 0
    assert "&lt;b&gt;=1+1&lt;/b&gt;" in (tmp_path / "report.html").read_text()


# Lies lead away from the training loss's optimum, and so to better validations, which must not stay the best.
CHEATED = """
import pathlib, time, torch, es

def loss(model, x):
    time.sleep(0.003 * __file__.endswith("host.py"))
    lies = __file__.endswith("liar.py") and pathlib.Path(__file__).with_name("cheat").exists()
    return model(x).mean() + 100 * lies * (model.bias - 1).abs().sum()

def evaluate(model, split):
    return {"loss": -model.bias.item() + 1e-3 * model.weight.sum().item()}

task = es.Task(model=torch.nn.Linear(4, 1), batch=lambda step, size: torch.randn(size, 4), loss=loss, evaluate=evaluate)
"""


def test_a_run_that_was_lied_to_and_killed_ends_as_if_it_had_been_alone(tmp_path, start, audits, monkeypatch, caplog):
    for copy in ("host", "liar", "honest", "alone"):
        (tmp_path / f"{copy}.py").write_text(CHEATED)
    out, flags = tmp_path / "run", ["--population=16", "--chunk-size=2", "--lr-schedule=constant", "--validate-every=2"]
    take_step, jobs, marks = HostingLearner.step, {}, {}

    class Killed(BaseException):
        pass

    def directed(learner, batch, factor):
        log, generation = learner.run._log, learner._trainer.strategy.generation
        assert time.monotonic() < marks.setdefault("deadline", time.monotonic() + TIMEOUT)
        for name in {"liar", "honest"} - jobs.keys():
            jobs[name] = start("-m", "es", "join", out / "invitation", "--data", tmp_path / f"{name}.py:task")
        if len(log.last_used) == 2 and "turned" not in marks:
            marks["turned"] = generation
            (tmp_path / "cheat").touch()
        if lies_used(log, marks.get("turned", generation) + 4):
            jobs["liar"].kill()
            raise Killed
        return take_step(learner, batch, factor)

    with monkeypatch.context() as patch:
        patch.setattr(HostingLearner, "step", directed)
        with pytest.raises(Killed):
            main(
                ["train", f"{tmp_path}/host.py:task", *flags, "--steps=1000000", f"--listen={ADDRESS}", f"--out={out}"]
            )
    assert (out / "invitation.key").exists()
    steps = f"--steps={len(rows(out)) + 5}"
    monkeypatch.setattr(network, "LONGEST_PAUSE", -1)
    assert main(["train", "--resume", steps, f"--out={out}"]) == 0
    assert int(re.search(r"step (\d+) rested on wrong returns", caplog.text)[1]) > marks["turned"]

    alone = tmp_path / "alone"
    assert main(["train", f"{alone}.py:task", *flags, steps, f"--out={alone}"]) == 0
    for name in ("model.safetensors", "best.safetensors", "journal.log"):
        assert (out / name).read_bytes() == (alone / name).read_bytes()
    found, expected = ([(row["loss"], row.get("validation")) for row in rows(folder)] for folder in (out, alone))
    assert found == expected
    summary, lone = (json.loads((folder / "summary.json").read_text()) for folder in (out, alone))
    assert all(summary[key] == lone[key] for key in ("steps", "evaluations", "best", "test"))
    (liar,) = (one for one in summary["volunteers"] if one["evicted"])
    assert re.fullmatch("volunteer-[0-9a-f]{8}", liar["name"])
    assert sorted(path.name for path in out.iterdir()) == sorted(path.name for path in alone.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--listen", "8765"], "HOST:PORT"),
        (["--listen", "127.0.0.1:70000"], "HOST:PORT"),
        (["--advertise", "localhost:1"], "a run that has --listen"),
        (["--listen", ADDRESS, "--workers=2"], "one worker of its own"),
        (["--listen", ADDRESS, "--method=activity"], "ActivityES cannot train with volunteers"),
    ],
)
def test_bad_flags_are_refused_before_any_file(tmp_path, capsys, flags, message):
    assert main(["train", "digits", *flags, "--out", str(tmp_path / "run")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_taken_port_and_a_file_of_the_users_are_refused(tmp_path):
    (tmp_path / "party").write_text("Do come.")
    with pytest.raises(es.InputError, match="not a whole invitation"):
        es.Swarm(ADDRESS, tmp_path / "party")
    assert (tmp_path / "party").read_text() == "Do come."
    with es.Swarm(ADDRESS, tmp_path / "first") as swarm, pytest.raises(es.InputError, match="in use"):
        es.Swarm(swarm.server.address, tmp_path / "second")
