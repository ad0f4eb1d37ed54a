"""The host's door. A thread of its own checks each caller, and passes well-formed messages to the trainer's."""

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
from collections.abc import Generator, Iterator
from http import HTTPStatus
from typing import Any, NamedTuple

from websockets.asyncio.client import ClientConnection, connect
from websockets.asyncio.server import ServerConnection, serve
from websockets.client import process_exception
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from es.core.errors import InputError, TrainingError, first_line
from es.distributed.swarm import messages
from es.distributed.swarm.invitation import Credentials, Invitation, fingerprint_of
from es.distributed.swarm.messages import (
    ENDED,
    LONGEST_PAUSE,
    REFUSED,
    TO_HOST_BYTES,
    Hello,
    StatePart,
    ToHost,
    ToVolunteer,
)

MOST_VOLUNTEERS = 1000
HELLO_SECONDS = 10.0  # for the handshakes, and again for the first message
DIALS = 10.0, 300  # from one address: a second, and at once
MESSAGES = 1.0, 20  # on one connection likewise, besides the answers to the host's own
_PART_BYTES = 2**18
_LOOK_SECONDS = 0.25  # between looks for an invitation that has been deleted
_CLOSE_SECONDS = 2.0
_MOST_ADDRESSES = 2**16
QUIET = logging.Logger("websockets")  # Strangers must not be able to fill the user's log.
QUIET.addHandler(logging.NullHandler())


class Allowance:
    """A token bucket."""

    def __init__(self, per_second: float, at_once: int) -> None:
        self.tokens = float(at_once)
        self._per_second = per_second
        self._at_once = at_once
        self._time = time.monotonic()

    def spend(self) -> bool:
        before, self._time = self._time, time.monotonic()
        refilled = self.tokens + (self._time - before) * self._per_second
        self.tokens = max(self.tokens, min(refilled, self._at_once))
        is_allowed = self.tokens >= 1
        self.tokens -= is_allowed
        return is_allowed


class Listener(socket.socket):
    """It hangs up on an address that dials too often, before that can cost a TLS handshake."""

    def __init__(self, host: str, port: int) -> None:
        family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        plain = socket.create_server((host.strip("[]"), port), family=family, backlog=MOST_VOLUNTEERS)
        super().__init__(fileno=plain.detach())
        self._dials: dict[str, Allowance] = {}

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        if len(self._dials) > _MOST_ADDRESSES:
            self._dials.clear()
        if not self._dials.setdefault(address[0], Allowance(*DIALS)).spend():
            connection.close()
            raise ConnectionAbortedError
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection, address


class Link:
    """One volunteer's connection. The training thread calls `send`, `send_state` and `close`, which never wait."""

    def __init__(self, connection: ServerConnection) -> None:
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._outbox: asyncio.Queue[Iterator[bytes]] = asyncio.Queue()
        self.allowance = Allowance(*MESSAGES)

    def send(self, message: bytes) -> None:
        self._loop.call_soon_threadsafe(self._outbox.put_nowait, iter([message]))

    def send_state(self, state: bytes) -> None:
        starts = range(0, len(state), _PART_BYTES)
        parts = (StatePart(state[start : start + _PART_BYTES], start == starts[-1]) for start in starts)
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
                    await asyncio.sleep(0)  # A long state must not keep the others waiting.


class Event(NamedTuple):
    link: Link
    message: ToHost | None  # None when the link is gone
    time: float


class Server:
    def __init__(self, listener: Listener, credentials: Credentials, events: queue.SimpleQueue[Event]) -> None:
        self._events = events
        self._listener = listener
        self._credentials = credentials
        self._connections: set[ServerConnection] = set()
        self._opened = time.monotonic()
        self._closing: int | None = None
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve()], daemon=True)
        self._thread.start()

    def close(self, code: int) -> None:
        """A resumed run that ends at once stays until those who waited for it have dialled, and heard so."""
        if code == ENDED and self._credentials.may_be_awaited:
            time.sleep(max(0, self._opened + LONGEST_PAUSE + 1 - time.monotonic()))
        self._closing = code
        self._thread.join(2 * _CLOSE_SECONDS)

    async def _serve(self) -> None:
        server = await serve(
            self._talk,
            sock=self._listener,
            ssl=self._credentials.context,
            process_request=self._check_caller,
            backlog=MOST_VOLUNTEERS,
            compression=None,
            max_size=TO_HOST_BYTES,
            max_queue=2,
            open_timeout=HELLO_SECONDS,
            close_timeout=_CLOSE_SECONDS,
            server_header=None,
            logger=QUIET,
        )
        while self._closing is None:
            await asyncio.sleep(_LOOK_SECONDS)
            with contextlib.suppress(OSError):  # If the new one cannot be written, the old secret is still void.
                if not self._credentials.path.exists():
                    leaving = self._hang_up(REFUSED, "the invitation has been replaced: ask for the new one")
                    self._credentials.invite()
                    await leaving
        server.close(close_connections=False)
        await self._hang_up(self._closing)

    def _hang_up(self, code: int, reason: str = "") -> asyncio.Future[Any]:
        return asyncio.gather(*(connection.close(code, reason) for connection in self._connections))

    def _check_caller(self, connection: ServerConnection, request: Request) -> Response | None:
        given = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if not hmac.compare_digest(given, f"Bearer {self._credentials.invitation.secret}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "")
        if len(self._connections) >= MOST_VOLUNTEERS:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "")
        return None

    async def _talk(self, connection: ServerConnection) -> None:
        link = Link(connection)
        self._connections.add(connection)
        sending = asyncio.create_task(link.keep_sending())
        try:
            data = await asyncio.wait_for(connection.recv(), HELLO_SECONDS)
            while link.allowance.spend():
                self._events.put(Event(link, messages.at_host(data), time.perf_counter()))
                data = await connection.recv()
            await connection.close(CloseCode.POLICY_VIOLATION, "too many messages")
        except messages.Malformed:
            await connection.close(CloseCode.POLICY_VIOLATION, "a message was malformed: do both have one Seedwise?")
        except (ConnectionClosed, TimeoutError):
            pass
        finally:
            sending.cancel()
            self._connections.discard(connection)
            self._events.put(Event(link, None, time.perf_counter()))


FIRST_SECONDS = 20.0  # of dialling in vain, before the host has ever answered
_MOST_WAITING = 1024  # messages. A host has far fewer on their way.
_FINAL = (REFUSED, CloseCode.POLICY_VIOLATION, CloseCode.MESSAGE_TOO_BIG)
_log = logging.getLogger("seedwise")
_RANDOM = secrets.SystemRandom()  # The global generator is the loss's, and is seeded for it.


class Client:
    """`patience` is how many seconds it goes on dialling a host that it has lost."""

    def __init__(self, invitation: Invitation, hello: Hello, patience: float) -> None:
        self.state_limit = 0  # bytes. It is known once the model is built.
        self._invitation = invitation
        self._hello = hello
        self._patience = patience
        self._deadline = time.monotonic() + min(patience, FIRST_SECONDS)
        self._inbox: queue.SimpleQueue[tuple[ClientConnection, ToVolunteer] | None] = queue.SimpleQueue()
        self._live: ClientConnection | None = None
        self._answering: ClientConnection | None = None
        self._error: Exception | None = None
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._keep_up())
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._task], daemon=True)
        self._thread.start()

    def messages(self) -> Iterator[ToVolunteer]:
        """Until the run ends. A state comes as one part, and what is left of a dropped connection is skipped."""
        while (item := self._inbox.get()) is not None:
            self._answering, message = item
            if self.is_connected:
                yield message
        if self._error is not None:
            raise self._error

    @property
    def is_connected(self) -> bool:
        """Whether an answer to the last message could still arrive."""
        return self._answering is self._live

    @property
    def has_more(self) -> bool:
        return not self._inbox.empty()

    def answer(self, message: ToHost) -> None:
        async def send(connection: ClientConnection) -> None:
            with contextlib.suppress(ConnectionClosed):
                await connection.send(messages.encode(message))

        if self._answering is not None and self.is_connected:
            asyncio.run_coroutine_threadsafe(send(self._answering), self._loop)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(5)

    async def _keep_up(self) -> None:
        try:
            async with contextlib.aclosing(aiter(self._dial())) as connections:  # type: ignore[type-var]
                async for connection in connections:
                    if await self._talk(connection) == ENDED:
                        return
                    _log.warning("seedwise: the host was lost, and is dialled again for up to %g s", self._patience)
                    self._deadline = time.monotonic() + self._patience
                    await asyncio.sleep(_RANDOM.uniform(0.1, 0.5))
        except asyncio.CancelledError:
            pass
        except Exception as error:
            self._error = error
        finally:
            self._inbox.put(None)

    def _dial(self) -> connect:
        invitation = self._invitation

        class Pinned(ClientConnection):
            async def handshake(self, *arguments: Any) -> None:
                """The secret goes only to the holder of the invitation's certificate."""
                certificate = self.transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
                if fingerprint_of(certificate) != invitation.fingerprint:
                    raise InputError(
                        f"{invitation.address} is not the host that wrote this invitation: ask for a new one"
                    )
                await super().handshake(*arguments)

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE  # No authority has signed it. `Pinned` checks it instead.
        return connect(
            f"wss://{invitation.address}",
            ssl=context,
            create_connection=Pinned,
            additional_headers={"Authorization": f"Bearer {invitation.secret}"},
            proxy=None,
            compression=None,
            max_size=messages.TO_VOLUNTEER_BYTES,
            close_timeout=2,
            process_exception=self._verdict,
            reconnect_delays=_pauses,
            logger=QUIET,
        )

    def _verdict(self, error: Exception) -> Exception | None:
        """None to dial again."""
        address = self._invitation.address
        if isinstance(error, InputError):
            return error
        if isinstance(error, InvalidStatus) and error.response.status_code == HTTPStatus.UNAUTHORIZED:
            return InputError(
                f"{address} does not take this invitation, which may have been replaced: ask for a new one"
            )
        if process_exception(error) is None and time.monotonic() < self._deadline:
            return None
        return TrainingError(
            f"cannot reach the host at {address} ({messages.as_text(first_line(error))}): check that the run is going "
            "on, and that its firewall and router let this port through"
        )

    async def _talk(self, connection: ClientConnection) -> int | None:
        """Returns the code with which the host closed it."""
        self._live = connection
        state = bytearray()
        try:
            await connection.send(messages.encode(self._hello))
            while self._inbox.qsize() < _MOST_WAITING and len(state) <= self.state_limit:
                message = messages.at_volunteer(await connection.recv())
                if not isinstance(message, StatePart):
                    self._inbox.put((connection, message))
                    continue
                state += message.data
                if message.is_last and len(state) <= self.state_limit:
                    self._inbox.put((connection, StatePart(bytes(state), True)))
                    state = bytearray()
            raise TrainingError("the host sends more than a run of this model can need")
        except messages.Malformed as error:
            raise TrainingError(f"the host sent a malformed message ({error}): do both have one Seedwise?") from None
        except ConnectionClosed as closed:
            if closed.rcvd is not None and closed.rcvd.code in _FINAL:
                raise TrainingError(
                    f"the host sent this volunteer away: {messages.as_text(closed.rcvd.reason)}"
                ) from None
            return None if closed.rcvd is None else closed.rcvd.code
        finally:
            self._live = None


def _pauses() -> Generator[float]:
    pause = 0.25
    while True:
        yield _RANDOM.uniform(pause / 2, pause)
        pause = min(2 * pause, messages.LONGEST_PAUSE)
