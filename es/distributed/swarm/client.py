"""A volunteer's line to the host. A thread of its own keeps it up, and dials again when it drops."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import queue
import secrets
import ssl
import threading
import time
from collections.abc import Generator, Iterator
from http import HTTPStatus
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.client import process_exception
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.frames import CloseCode

from es.core.errors import InputError, TrainingError, first_line
from es.distributed.swarm import messages
from es.distributed.swarm.invitation import Invitation, fingerprint_of
from es.distributed.swarm.messages import ENDED, REFUSED, Hello, StatePart, ToHost, ToVolunteer
from es.distributed.swarm.server import QUIET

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
