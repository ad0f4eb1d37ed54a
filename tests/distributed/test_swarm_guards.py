"""What a host makes of callers that misbehave, and a volunteer of such a host. All is on loopback."""

import contextlib
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import es
from es.cli import main
from es.core import checkpoint, journal
from es.core.observations import Tally
from es.core.protocols import Share, Work
from es.distributed.swarm import messages, network
from es.distributed.swarm.invitation import Invitation
from es.distributed.swarm.round import outliers
from es.run import hosting
from es.run.volunteering import Follower
from tests.distributed.test_swarm import ADDRESS, SHARED, Host, until

TALLY = 128 * (2 * 6 + 1)  # bytes


@pytest.fixture
def host(tmp_path):
    with es.Swarm(ADDRESS, tmp_path / "invitation") as swarm:
        host = Host(swarm)
        host.invitation = Invitation.read(tmp_path / "invitation")
        yield host


def dial(invitation):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    headers = {"Authorization": f"Bearer {invitation.secret}"} if invitation.secret else {}
    return connect(
        f"wss://{invitation.address}", ssl=context, additional_headers=headers, proxy=None, close_timeout=0.05
    )


def closing_code(connection, *sent):
    try:
        for message in sent:
            connection.send(message)
        while True:
            connection.recv(30)
    except ConnectionClosed as closed:
        return closed.rcvd and closed.rcvd.code


def hello(name="guest"):
    return messages.encode(messages.Hello(messages.VERSION, np.random.default_rng().bytes(16), name))


@pytest.mark.parametrize("secret", ["", "0" * 32])
def test_without_the_secret_nothing_is_served(host, secret):
    with pytest.raises(InvalidStatus) as refusal, dial(host.invitation._replace(secret=secret)):
        pass
    assert (refusal.value.response.status_code, refusal.value.response.body) == (401, b"")


def test_the_secret_goes_only_to_the_invitations_certificate(host, monkeypatch):
    seen = []
    monkeypatch.setattr(network.hmac, "compare_digest", lambda *secrets: seen.append(secrets))
    line = "seedwise://{}@{}/{}".format(*host.invitation._replace(fingerprint="0" * 64))
    with pytest.raises(es.InputError, match="is not the host that wrote this invitation"):
        es.volunteer(line, SHARED["strategy"]("OpenES"), SHARED["loss"], SHARED["batch"])
    assert not seen


def test_a_host_that_is_gone_is_named(host):
    host.swarm.close()
    line = "seedwise://{}@{}/{}".format(*host.invitation)
    with pytest.raises(es.TrainingError, match=r"cannot reach the host at 127\.0\.0\.1") as error:
        es.volunteer(line, SHARED["strategy"]("OpenES"), SHARED["loss"], SHARED["batch"], timeout=0.1)
    assert host.invitation.secret not in str(error.value)


def test_size_rate_and_time_are_limited(host, monkeypatch):
    with dial(host.invitation) as connection:
        assert closing_code(connection, bytes(messages.TO_HOST_BYTES + 1)) in (1009, None)  # A reset can overtake it.
    with dial(host.invitation) as connection:
        assert closing_code(connection, hello(), *[messages.encode(messages.Ready())] * 40) == 1008
    monkeypatch.setattr(network, "HELLO_SECONDS", 0.05)
    with dial(host.invitation) as connection:
        assert closing_code(connection) == 1000


def test_an_address_that_dials_too_often_is_hung_up_on(monkeypatch):
    monkeypatch.setattr(network, "DIALS", (0.0, 2))
    with network.Listener("127.0.0.1", 0) as listener:
        for _ in range(3):
            socket.create_connection(listener.getsockname(), 30).close()
        for _ in range(2):
            listener.accept()[0].close()
        with pytest.raises(ConnectionAbortedError):
            listener.accept()


NUMBERS = st.integers(-1, 3) | st.integers(-(2**63), 2**63 - 1) | st.floats()
VALUES = st.recursive(NUMBERS | st.none() | st.text(max_size=9) | st.binary(max_size=16), st.lists, max_leaves=6)


def spoilt(*examples):
    """Messages with one field of any value, with a byte changed, or of any bytes."""

    @st.composite
    def message(draw):
        fields = msgspec.msgpack.decode(messages.encode(draw(st.sampled_from(examples))))
        if draw(st.booleans()):
            return messages.encode(fields | {draw(st.sampled_from(sorted(fields))): draw(VALUES)})
        data = bytearray(messages.encode(fields))
        data[draw(st.integers(0, len(data) - 1))] = draw(st.integers(0, 255))
        return bytes(data)

    return message() | st.binary(max_size=30) | st.text(max_size=9)


def test_no_message_stops_a_host_or_changes_its_result(host):
    result = messages.Returns(messages.Proof(0, [0.0]), 0.0, [messages.Found(bytes(8), b"")] * 4)

    @settings(max_examples=25)
    @given(st.integers(0, 2), st.lists(spoilt(messages.Begin(0, ""), messages.Ready(), result), max_size=3))
    def check(proper, others):
        with dial(host.invitation) as connection:
            for message in [hello("\x1b[2J\n"), messages.encode(messages.Begin(0, ""))][:proper] + others:
                try:
                    connection.send(message)
                except ConnectionClosed:
                    break
            host.step()

    check()
    assert host.has_the_bits_of_one_worker()
    assert all(credit.name.isprintable() for credit in host.swarm.peers.credits.values())


@pytest.mark.parametrize("found", [(bytes(7), b""), (bytes(8), bytes(TALLY)), (b"\xff" * 8, b"\x7f" * TALLY)])
def test_returns_of_the_wrong_size_or_of_any_bytes_evict(host, found):
    with dial(host.invitation) as connection:
        connection.send(hello())
        connection.send(messages.encode(messages.Begin(0, "")))
        population, peers = host.trainer.strategy.ask(), host.swarm.peers

        def evaluate():
            host.trainer.evaluate(population, SHARED["batch"](0))

        until(lambda: any(one.loan for one in peers.volunteers.values()), evaluate)
        (loan,) = (one.loan for one in peers.volunteers.values())
        result = messages.Returns(loan.proof, 0.0, [messages.Found(*found)] * len(loan.jobs))
        connection.send(messages.encode(result))
        until(lambda: host.credit("guest")["evicted"], evaluate)
        assert closing_code(connection) == network.REFUSED


def test_any_message_from_a_host_is_used_or_refused_with_an_error():
    leader = es.Trainer(SHARED["strategy"]("OpenES"), SHARED["loss"], chunk_size=8)
    losses = leader.evaluate(leader.strategy.ask(), SHARED["batch"](0))
    welcome = messages.Welcome(messages.TrainerSpec.of(leader), None)
    lease = messages.Lease(
        0, [1], es.core.batches.quick_fingerprint(SHARED["batch"](0)), messages.Conditions.of(leader)
    )

    def follower(welcome):
        return Follower(SHARED["strategy"]("OpenES"), SHARED["loss"], SHARED["batch"], welcome)

    assert follower(welcome).work_on(lease, lambda: True).found[0].numbers == losses[8:].numpy().tobytes()
    state = messages.CheckpointPart(checkpoint.encode(leader.checkpoint_state()), True)
    line = journal.to_line(leader.entry() | {"step": 1})

    @settings(max_examples=150)
    @given(spoilt(welcome, lease, messages.JournalLine(line), state))
    def check(data):
        try:
            match message := messages.decode(data, messages.ToVolunteer):
                case messages.Welcome():
                    follower(message)
                case messages.Lease():
                    follower(welcome).work_on(message, lambda: True)
                case messages.JournalLine(line):
                    follower(welcome).take_line(line)
                case messages.CheckpointPart(data):
                    follower(welcome).take_checkpoint(data)
        except (messages.Malformed, es.InputError, es.TrainingError):
            pass

    check()


def test_an_impossible_tally_is_always_checked():
    tally = Tally([es.ObservationNorm(1)])
    with tally.counting():
        tally.norms[0].observe(SHARED["batch"](0)[0][:, :1])
    own = Share(np.ones(2), tally.to_digits())
    work = Work(None, None, None, None, as_sums=tally.as_sums)
    assert not outliers({1: own}, {0: own}, work)
    for place, digit in [(15, -1), (0, 1), (16, 2**62), (12, 1), (28, 1)]:
        digits = own.observed.copy()
        digits[place] = digit
        assert outliers({1: own._replace(observed=digits)}, {0: own}, work) == [1], place


def test_only_another_kind_of_machine_may_drift():
    proof, close = messages.Proof(1, [1.0, -2.0]), messages.Proof(2, [1.0, -2.000001])
    assert (proof.accepts(close, may_drift=True), proof.accepts(close, may_drift=False)) == (True, False)
    assert not proof.accepts(messages.Proof(2, [1.001, -2.0]), may_drift=True)


def test_a_lease_of_empty_chunks_is_malformed():
    conditions = {"controls": {}, "plan": {"chunk_size": 0}, "graphs": []}
    lease = {"type": "Lease", "generation": 0, "jobs": [0], "batch": 0, "conditions": conditions}
    with pytest.raises(messages.Malformed, match="a chunk must have members"):
        messages.decode(messages.encode(lease), messages.ToVolunteer)


def test_a_volunteer_refuses_a_checkpoint_over_its_limit(host):
    greeting = messages.Hello(messages.VERSION, bytes(16), "guest")
    with contextlib.closing(network.Client(host.invitation, greeting, 5)) as client, ThreadPoolExecutor(1) as thread:
        client.checkpoint_limit = 100

        def ask_for_a_checkpoint():
            received = client.messages()
            next(received)
            client.answer(messages.Begin(None, ""))
            return next(received)

        outcome = thread.submit(ask_for_a_checkpoint)
        try:
            until(outcome.done, host.step)
        finally:
            host.swarm.close(has_ended=False)
    assert "more than a run of this model can need" in str(outcome.exception())


def test_settings_travel_without_the_hosts_paths_and_use_the_volunteers_copies(tmp_path):
    rewards = ("exact", "/home/host/score.py:a", "/home/host/score.py:b")
    given = {"task": "/home/host/rows.jsonl", "test": "/home/host/test.jsonl", "model": "/home/host/base.v2"}
    table = hosting.to_travel(dict(**given, reward=rewards, listen=ADDRESS))
    assert ("home" in str(table), "listen" in table) == (False, False)
    own = [tmp_path / name for name in ("test.jsonl", "my rows.jsonl", "score.py:b", "mine.py:a", "model")]
    for path in own[:2]:
        path.touch()
    own[4].mkdir()
    arrived = hosting.on_arrival(table, own, [])
    assert [arrived["test"], arrived["task"], *arrived["reward"][:0:-1], arrived["model"]] == list(map(str, own))


def test_only_the_name_that_the_volunteer_gave_is_called(tmp_path, capsys):
    table = {"task": "/file-0/t.py:main"}
    assert hosting.on_arrival(table, [tmp_path / "t.py:task"], [])["task"] == f"{tmp_path}/t.py:task"
    rewards = {"task": "/file-0/a.jsonl", "reward": ["/file-1/b.py:f", "/file-2/b.py:g"]}
    with pytest.raises(es.InputError, match=r"the run reads 'b\.py:g'"):
        hosting.on_arrival(rewards, [tmp_path / "a.jsonl", tmp_path / "b.py:f"], [])
    assert main(["join", f"seedwise://{'0' * 32}@127.0.0.1:1/{'0' * 64}", "--data", "t.py"]) == 2
    assert "write --data t.py:NAME" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"task": "notes.txt"}, "a file of this machine's"),
        ({"task": "~/run.py:task"}, "a file of this machine's"),
        ({"task": "gym:/file-0/../env.py:Env"}, "a file of this machine's"),
        ({"task": "/file-0/a.jsonl", "reward": ["exact", "x.py:f"]}, "a file of this machine's"),
        ({"task": "/file-0/a.jsonl", "model": "private"}, "also the name of a file here"),
        ({"task": "gym:this:Env-v0"}, "add --package"),
        ({"task": "/file-0/task.py:task"}, "name your own copy"),
    ],
)
def test_a_host_cannot_choose_what_a_volunteer_reads_or_runs(table, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("private").mkdir()
    with pytest.raises(es.InputError, match=message):
        hosting.on_arrival(table, [], [])
