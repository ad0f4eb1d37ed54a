"""Many workers: chunks for all, shared updates, and what one worker does in a large job."""

import json
import sys
import tomllib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import es
from es.cli import main
from es.cli.forecast import EmulatedTrainer
from es.distributed.mpi.launch import mpirun_command
from es.distributed.transport import EmulatedTransport
from es.evaluation.vmap.sizes import size_for_enough_chunks
from es.strategies.optimizers import Sharing
from tests.processes import PROGRAMS, printed, python, run, warmed
from tests.support import classification, cross_entropy, mlp, same

SCRIPT = PROGRAMS / "sharing.py"


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(1, 1100))
def test_a_chunk_shrinks_only_if_workers_would_sit_idle(population, usual, workers):
    size = size_for_enough_chunks(population, usual, workers)
    assert -(-population // size) >= min(workers, population)
    assert size == usual if -(-population // usual) >= workers else size <= usual
    assert size in (1, usual) or size % 2 == 0


def test_a_checkpoint_keeps_the_chunks_of_the_workers_that_began_it(caplog):
    def trainer(**options):
        torch.manual_seed(0)
        return es.Trainer(es.OpenES(nn.Linear(6, 2**10), population=256), cross_entropy, **options)

    many, resumed, few = trainer(min_chunks=32), trainer(), trainer()
    assert (many.prepare(classification()), few.prepare(classification())) == (8, 64)
    assert caplog.text.count("size 8 in place of 64") == 1
    resumed.load_state_dict(many.state_dict())
    for one in (many, resumed):
        assert one.step(classification(rows=32)).step == 1  # A batch that has grown is planned anew.
        assert one.chunk_size == 8
    assert same(many.strategy.space.module, resumed.strategy.space.module)

    wide = EmulatedTrainer(few.strategy, cross_entropy, 32)
    wide.load_state_dict(few.state_dict())
    assert wide.prepare(classification()) == 64
    assert trainer(min_chunks=32, chunk_size=100).prepare(classification()) == 100


def test_probes_are_cut_into_enough_chunks_too():
    def chunks(workers):
        loss = lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], reduction="none")  # noqa: E731
        trainer = EmulatedTrainer(es.ActivityES(mlp(), probes=8, estimator="full"), loss, workers)
        trainer.step(classification())
        return trainer.transport.jobs

    assert chunks(1) == chunks(2) < 7 <= chunks(7) < chunks(1000)


def test_the_most_chunks_of_any_exchange_count_and_not_the_last():
    transport = EmulatedTransport(4)
    for population in (16, 4):
        trainer = es.Trainer(es.OpenES(mlp(), population=population), cross_entropy, comm=transport, chunk_size=2)
        trainer.step(classification())
    assert transport.jobs == 8


def test_a_run_on_many_workers_has_the_same_bits_from_its_config_its_checkpoint_and_its_journal(tmp_path):
    def train(*flags):
        assert main(["train", *map(str, flags), "--progress=none"]) == 0

    def weights(name):
        return (tmp_path / name / "model.safetensors").read_bytes()

    flags = ["digits", "--population=16", "--threads=1", "--lr-schedule=constant", "--share-update=on"]
    result = python("-m", "es", "train", *flags, "--steps=2", "--workers=5", "--out", tmp_path / "many")
    assert (result.stderr.count("size 2 in place of 4"), "idle" in result.stderr) == (1, False), result.stderr
    assert tomllib.loads((tmp_path / "many/config.toml").read_text())["min_chunks"] == 5
    train("--config", tmp_path / "many/config.toml", "--workers=1", "--out", tmp_path / "again")
    assert main(["replay", str(tmp_path / "many"), "--out", str(tmp_path / "replayed")]) == 0
    assert weights("many") == weights("again") == weights("replayed")

    train("--resume", "--steps=4", "--workers=1", "--out", tmp_path / "many")
    train(*flags, "--min-chunks=5", "--steps=4", "--out", tmp_path / "whole")
    assert weights("many") == weights("whole")
    sizes = {json.loads(path.read_text())["chunk_size"] for path in tmp_path.glob("*/summary.json")}
    assert sizes == {2}


@given(st.lists(st.tuples(st.integers(1, 3), st.lists(st.integers(1, 70), max_size=3)), min_size=1), st.integers(1, 9))
def test_every_row_of_an_update_has_one_worker(groups, workers):
    tensors = [torch.empty(shape, device="meta") for _, shape in groups]
    sharing = Sharing(tensors, [[number] * count for number, (count, _) in enumerate(groups)], 1)
    parts = [sharing.rows_of(place, workers) for place in range(workers)]
    for number, (_, shape) in enumerate(groups):
        assert [row for part in parts for row in part.get(number, [])] == list(range(shape[0] if shape else 1))
    assert all(rows.start % 8 == 0 for part in parts for rows in part.values())


def check_same_bits(lines):
    for line in lines:
        for name, found in line["results"].items():
            assert found["digests"] == found["alone"], name
    return {line["rank"]: line["results"]["adam"] for line in lines}


def test_a_shared_update_keeps_the_bits_and_the_traffic(mpi):
    first, second = check_same_bits(printed(mpi.python(2, SCRIPT))).values()
    assert first["bytes"] + second["bytes"] == 2 * 21 + 4 * 12
    assert first["part"] + second["part"] == pytest.approx(1 + 1 / 8)  # One update in eight is not shared.
    assert max(first["part"], second["part"]) < 0.75


def test_workers_share_by_default_where_it_pays_and_fits_and_else_say_nothing(openmpi):
    result = openmpi.python(3, SCRIPT, "default")
    lines = printed(result)
    assert (len(lines), "update" in result.stderr) == (3, False), result.stderr
    for line in lines:
        assert line["results"].pop("maps left") == 0
        expected = {"large", "one tells", "redone", "going_back", "with_another", "interrupted", "small, asked for"}
        expected |= {"a part of the world"} if line["rank"] < 2 else set()
        assert {name for name, (has_team, _) in line["results"].items() if has_team} == expected
        assert [name for name, (_, is_same) in line["results"].items() if not is_same] == []


def test_each_host_shares_its_own_update(openmpi):
    found = check_same_bits(printed(openmpi.python(3, SCRIPT, "hosts")))
    assert (found[0]["part"] < 0.75, found[1]["part"] < 0.75, found[2]["part"]) == (True, True, 1)


def test_the_sums_of_gpus_keep_the_bits_over_gloo(openmpi):
    assert len(check_same_bits(printed(openmpi.python(3, SCRIPT, "devices hosts")))) == 3


@pytest.mark.parametrize("hazard", ["killed 0", "devices killed 1"])
def test_a_worker_that_is_killed_in_a_shared_update_is_survived(openmpi, hazard):
    command, env = mpirun_command(str(openmpi.mpirun), 3, survive=True)
    found = check_same_bits(printed(run([*command, sys.executable, SCRIPT, hazard], warmed(env))))
    assert [survivor["workers"] for survivor in found.values()] == [2, 2]


def test_too_little_shared_memory_is_named(openmpi):
    result = openmpi.python(2, SCRIPT, "no room")
    assert (result.returncode != 0, result.stderr.count("needs 2,147 MB in /dev/shm")) == (True, 1), result.stderr


def test_a_worker_that_stalls_in_a_shared_update_is_named(openmpi):
    result = openmpi.python(2, SCRIPT, "stalled 1")
    assert (result.returncode != 0, result.stderr.count("worker 1 has stalled")) == (True, 1), result.stderr


def test_a_strategy_that_cannot_share_its_update_says_so():
    transport, notices = EmulatedTransport(2), []
    transport.notify = notices.append
    es.Trainer(es.SNES(np.zeros(3)), lambda x, _: x.sum(), comm=transport, share_update=True)
    assert "repeats the update" in " ".join(notices)
    with pytest.raises(es.InputError, match="share_update must be True or False"):
        es.Trainer(es.OpenES(mlp()), cross_entropy, share_update="off")


def test_a_worker_makes_no_more_calls_in_a_larger_job():
    def calls(workers):
        model = nn.Sequential(es.ObservationNorm(6), mlp())
        trainer = EmulatedTrainer(es.OpenES(model, population=16 * workers), cross_entropy, workers, chunk_size=8)
        trainer.step(classification())
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            trainer.evaluate(trainer.strategy.ask(), classification())
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(1024) < calls(4) + 100


def test_the_doctor_says_what_a_job_loses_to_the_update(capsys, monkeypatch):
    monkeypatch.setattr("es.cli.doctor._mpi", list)
    assert main(["doctor", "digits", "--model=linear", "--population=64", "--workers=100"]) == 0
    said = capsys.readouterr().out
    assert "650 parameters, 64 members, 100 workers, 8 a host" in said
    assert ("36 workers would sit idle" in said, said.count("% of a step")) == (True, 2)
    assert "not the default here" in said
    assert main(["doctor", "digits", "--model=mlp:width=256,depth=2", "--population=2048", "--workers=1024"]) == 0
    assert "shared, as by default" in capsys.readouterr().out
    assert main(["doctor", "--workers=100"]) == 2
