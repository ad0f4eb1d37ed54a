"""The host's door. A thread of its own checks each caller, and passes well-formed messages to the trainer's."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import logging
import queue
import socket
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, NamedTuple

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from es.distributed.swarm import messages
from es.distributed.swarm.invitation import Credentials
from es.distributed.swarm.messages import ENDED, LONGEST_PAUSE, REFUSED, TO_HOST_BYTES, StatePart, ToHost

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
