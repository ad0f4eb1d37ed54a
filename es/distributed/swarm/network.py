"""Both ends of a swarm's connections, which are WebSockets over TLS, and the limits that protect each from the other.

Each end has a thread for its event loop, so that connections stay alive through a long step.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import logging
import queue
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Coroutine, Iterable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.asyncio.server import ServerConnection, serve
from websockets.client import process_exception
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.protocol import State

from es.core.errors import InputError, TrainingError, first_line
from es.distributed.swarm import messages
from es.distributed.swarm.invitation import Invitation, fingerprint_of, load_key, split_address
from es.distributed.swarm.messages import CheckpointPart, Hello, ToHost, ToVolunteer

ENDED, REFUSED = 4000, 4001  # closing codes
MOST_VOLUNTEERS = 1000
HELLO_SECONDS = 10.0  # for the handshakes, and again for the first message
DIALS = 10.0, 300  # from one address: so many a second, and so many in a burst
MESSAGES = 1.0, 20  # likewise on one connection, besides the answers to the host's own
LONGEST_PAUSE = 4.0  # seconds between a volunteer's tries to dial
_FIRST_SECONDS = 20.0  # of dialling in vain, before the host has ever answered
_FINAL = (REFUSED, CloseCode.POLICY_VIOLATION, CloseCode.MESSAGE_TOO_BIG)  # A volunteer does not dial again.
_MOST_WAITING = 1024  # messages at a volunteer. A host has far fewer on their way.
_PART_BYTES = 2**18
_LOOK_SECONDS = 0.25  # between looks for an invitation that has been deleted
_CLOSE_SECONDS = 2.0
_MOST_ADDRESSES = 2**16
_RANDOM = secrets.SystemRandom()  # The global generator is the loss's, and is seeded for it.
_log = logging.getLogger("seedwise")
_QUIET = logging.Logger("websockets")  # Strangers must not be able to fill the user's log.
_QUIET.addHandler(logging.NullHandler())


class TokenBucket:
    def __init__(self, per_second: float, burst: int) -> None:
        self.tokens = float(burst)
        self._per_second = per_second
        self._burst = burst
        self._time = time.monotonic()

    def spend(self) -> bool:
        before, self._time = self._time, time.monotonic()
        refilled = self.tokens + (self._time - before) * self._per_second
        self.tokens = max(self.tokens, min(refilled, self._burst))
        is_allowed = self.tokens >= 1
        self.tokens -= is_allowed
        return is_allowed


class Listener(socket.socket):
    """It hangs up on an address that dials too often, before that can cost a TLS handshake."""

    def __init__(self, host: str, port: int) -> None:
        family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        plain = socket.create_server((host.strip("[]"), port), family=family, backlog=MOST_VOLUNTEERS)
        super().__init__(fileno=plain.detach())
        self._dials: dict[str, TokenBucket] = {}

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        if len(self._dials) > _MOST_ADDRESSES:
            self._dials.clear()
        if not self._dials.setdefault(address[0], TokenBucket(*DIALS)).spend():
            connection.close()
            raise ConnectionAbortedError
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection, address


class Link:
    """One volunteer's connection. The training thread calls its plain methods, which never wait."""

    def __init__(self, server: Server, connection: ServerConnection) -> None:
        self._server, self._connection = server, connection
        self._loop = asyncio.get_running_loop()
        self._outbox: asyncio.Queue[Iterable[bytes]] = asyncio.Queue()
        self.allowance = TokenBucket(*MESSAGES)

    def send(self, message: bytes) -> None:
        self._server.bytes_sent += len(message)
        self._loop.call_soon_threadsafe(self._outbox.put_nowait, [message])

    def send_checkpoint(self, state: bytes) -> None:
        self._server.bytes_sent += len(state)
        starts = range(0, len(state), _PART_BYTES)
        parts = (CheckpointPart(state[start : start + _PART_BYTES], start == starts[-1]) for start in starts)
        self._loop.call_soon_threadsafe(self._outbox.put_nowait, map(messages.encode, parts))

    def close(self, code: int, reason: str = "") -> None:
        asyncio.run_coroutine_threadsafe(self._connection.close(code, reason), self._loop)

    async def keep_sending(self) -> None:
        with contextlib.suppress(ConnectionClosed):
            while True:
                batch = await self._outbox.get()
                self.allowance.tokens += 1
                for message in batch:
                    await self._connection.send(message)
                    await asyncio.sleep(0)  # A long checkpoint must not keep the others waiting.


class Server:
    """The host's end. It takes its port at once, and lets nobody in before `open`.

    If there is an invitation at `earlier`, its port is kept, so that its volunteers find the host again.
    """

    def __init__(self, listen: str, advertise: str | None, earlier: Path | None) -> None:
        host, port = split_address("listen", listen)
        shown, shown_port = split_address("advertise", advertise or host, 0)
        # A file of the user's is refused here, and so is never replaced.
        self._earlier = Invitation.read(earlier) if earlier is not None and earlier.exists() else None
        if self._earlier is not None and not port and not shown_port:
            _, port = split_address("listen", self._earlier.address)
        try:
            self._listener = Listener(host, port)
        except OSError as error:
            raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        if shown in ("0.0.0.0", "[::]"):
            shown = socket.gethostname()
        self.address = f"{shown}:{shown_port or self._listener.getsockname()[1]}"
        self.is_open = False
        self.bytes_sent = 0
        # For the training thread: each well-formed message, or None when a link is gone, with the time that it came.
        self.inbox: queue.SimpleQueue[tuple[Link, ToHost | None, float]] = queue.SimpleQueue()
        self._connections: set[ServerConnection] = set()

    def open(self, path: Path, is_fresh: bool) -> None:
        """Write the invitation, and let in those who hold it. It has the earlier secret, unless the run `is_fresh`."""
        if is_fresh:
            self._earlier = None
        context, fingerprint = load_key(path.with_name(f"{path.name}.key"))
        secret = secrets.token_hex(16) if self._earlier is None else self._earlier.secret
        self._invitation = Invitation(secret, self.address, fingerprint)
        self._invitation.write(path)
        self._opened = time.monotonic()
        self.is_open = True
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(context, path)], daemon=True)
        self._thread.start()

    def close(self, has_ended: bool) -> None:
        """A resumed run that ends at once stays until those who waited for it have dialled, and heard so."""
        if self.is_open:
            if has_ended and self._earlier is not None:
                time.sleep(max(0, self._opened + LONGEST_PAUSE + 1 - time.monotonic()))
            self._closing_code = ENDED if has_ended else CloseCode.SERVICE_RESTART
            self.is_open = False
            self._thread.join(2 * _CLOSE_SECONDS)
        self._listener.close()

    async def _serve(self, context: ssl.SSLContext, path: Path) -> None:
        server = await serve(
            self._talk,
            sock=self._listener,
            ssl=context,
            process_request=self._check_caller,
            backlog=MOST_VOLUNTEERS,
            compression=None,
            max_size=messages.TO_HOST_BYTES,
            max_queue=2,
            open_timeout=HELLO_SECONDS,
            close_timeout=_CLOSE_SECONDS,
            server_header=None,
            logger=_QUIET,
        )
        while self.is_open:
            await asyncio.sleep(_LOOK_SECONDS)
            with contextlib.suppress(OSError):  # If the new one cannot be written, the old secret is still void.
                if not path.exists():
                    leaving = self._hang_up(REFUSED, "the invitation has been replaced: ask for the new one")
                    self._invitation = self._invitation._replace(secret=secrets.token_hex(16))
                    self._invitation.write(path)
                    await leaving
        server.close(close_connections=False)
        await self._hang_up(self._closing_code)

    def _hang_up(self, code: int, reason: str = "") -> asyncio.Future[Any]:
        return asyncio.gather(*(connection.close(code, reason) for connection in self._connections))

    def _check_caller(self, connection: ServerConnection, request: Request) -> Response | None:
        given = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if not hmac.compare_digest(given, f"Bearer {self._invitation.secret}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "")
        if len(self._connections) >= MOST_VOLUNTEERS:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "")
        return None

    async def _talk(self, connection: ServerConnection) -> None:
        link = Link(self, connection)
        self._connections.add(connection)
        sending = asyncio.create_task(link.keep_sending())
        try:
            data = await asyncio.wait_for(connection.recv(), HELLO_SECONDS)
            while link.allowance.spend():
                self.inbox.put((link, messages.decode(data, ToHost), time.perf_counter()))
                data = await connection.recv()
            await connection.close(CloseCode.POLICY_VIOLATION, "too many messages")
        except messages.Malformed:
            await connection.close(CloseCode.POLICY_VIOLATION, "a message was malformed: do both have one Seedwise?")
        except (ConnectionClosed, TimeoutError):
            pass
        finally:
            sending.cancel()
            self._connections.discard(connection)
            self.inbox.put((link, None, time.perf_counter()))


class Client:
    """A volunteer's end. `patience` is for how many seconds it dials a host that it has lost."""

    def __init__(self, invitation: Invitation, hello: Hello, patience: float) -> None:
        self.checkpoint_limit = 0  # bytes. It is known once the model is built.
        self._invitation = invitation
        self._hello = hello
        self._patience = patience
        self._connection: ClientConnection | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):  # At its end it cancels what Ctrl-C has left pending.
            self._loop.run_forever()

    def _wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def messages(self) -> Iterator[ToVolunteer]:
        """The host's messages until its run ends, over as many connections as that takes."""
        patience = min(self._patience, _FIRST_SECONDS)
        while True:
            self._connection = self._dial(time.monotonic() + patience)
            self.answer(self._hello)
            try:
                yield from self._received(self._connection)
            except messages.Malformed as error:
                raise TrainingError(f"the host's message is malformed ({error}): do both have one Seedwise?") from None
            except ConnectionClosed as closed:
                if closed.rcvd is not None and closed.rcvd.code == ENDED:
                    return
                if closed.rcvd is not None and closed.rcvd.code in _FINAL:
                    reason = messages.as_text(closed.rcvd.reason)
                    raise TrainingError(f"the host sent this volunteer away: {reason}") from None
            patience = self._patience
            _log.warning("seedwise: the host was lost, and is dialled again for up to %g s", patience)
            time.sleep(_RANDOM.uniform(0.1, 0.5))

    def _received(self, connection: ClientConnection) -> Iterator[ToVolunteer]:
        """A checkpoint comes out as one part. What is left of a connection that has dropped is skipped."""
        parts = bytearray()
        while True:
            message = messages.decode(self._wait_for(connection.recv()), ToVolunteer)
            if isinstance(message, CheckpointPart):
                parts += message.data
                if len(parts) > self.checkpoint_limit:
                    raise TrainingError("the host sends more than a run of this model can need")
                if not message.is_last:
                    continue
                message, parts = CheckpointPart(bytes(parts), True), bytearray()
            if self.is_connected():
                yield message

    def is_connected(self) -> bool:
        """Whether an answer to the last message could still arrive."""
        return self._connection is not None and self._connection.state is State.OPEN

    def answer(self, message: ToHost) -> None:
        """It does not wait. If the connection has dropped, `messages` finds that out."""
        assert self._connection is not None
        asyncio.run_coroutine_threadsafe(self._connection.send(messages.encode(message)), self._loop)

    def close(self) -> None:
        if self._connection is not None:
            self._wait_for(self._connection.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_CLOSE_SECONDS)

    def _dial(self, deadline: float) -> ClientConnection:
        address, pause = self._invitation.address, 0.25
        while True:
            try:
                return self._wait_for(_connect(self._invitation))
            except InputError:
                raise
            except Exception as error:
                if isinstance(error, InvalidStatus) and error.response.status_code == HTTPStatus.UNAUTHORIZED:
                    raise InputError(
                        f"{address} does not take this invitation, which may have been replaced: ask for a new one"
                    ) from None
                is_transient = process_exception(error) is None
                if not is_transient or time.monotonic() > deadline:
                    raise TrainingError(
                        f"cannot reach the host at {address} ({messages.as_text(first_line(error))}): check that the "
                        "run is going on, and that its firewall and router let this port through"
                    ) from error
            time.sleep(_RANDOM.uniform(pause / 2, pause))
            pause = min(2 * pause, LONGEST_PAUSE)


async def _connect(invitation: Invitation) -> ClientConnection:
    class Pinned(ClientConnection):
        async def handshake(self, *arguments: Any) -> None:
            """The secret goes only to the holder of the invitation's certificate."""
            certificate = self.transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
            if fingerprint_of(certificate) != invitation.fingerprint:
                raise InputError(f"{invitation.address} is not the host that wrote this invitation: ask for a new one")
            await super().handshake(*arguments)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE  # No authority has signed it. `Pinned` checks it instead.
    return await connect(
        f"wss://{invitation.address}",
        ssl=context,
        create_connection=Pinned,
        additional_headers={"Authorization": f"Bearer {invitation.secret}"},
        proxy=None,
        compression=None,
        max_size=messages.TO_VOLUNTEER_BYTES,
        max_queue=_MOST_WAITING,
        close_timeout=_CLOSE_SECONDS,
        logger=_QUIET,
    )
