"""Answers the requests of other ranks.

Note: the server's threads
Every rank is connected to rank 0, so a thread for each connection would be thousands there. One thread, the *watcher*,
therefore reads from all of them, and never waits for any one. A meeting needs no more: its handler notes the request,
and the reply is sent when the last rank has come. Any other request may take time, so its connection gets a thread
until it has been quiet for a while. Only the watcher touches its selector. Other threads go through `call_soon`.
"""

import contextlib
import functools
import hmac
import json
import logging
import secrets
import select
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control import wire
from zcore._runtime.control.threads import engine_thread
from zcore._runtime.control.wire import FRAME, GREETING, Buffers, Message

Handler = Callable[[int, Message, bytearray], tuple[Message, Buffers]]
"""Takes the sender, its request and its bytes. Returns the reply and its bytes."""
Reply = Callable[[bytes], None]
"""Takes the result of `encode_reply`. Any thread may call it, once, and it does not wait."""
DeferringHandler = Callable[[int, Message, Reply], None]
"""Takes the sender and its request, and must not wait."""

RETRY_SECONDS = 0.05  # while descriptors or threads are short
_GREETING_SECONDS = 10
_QUIET_SECONDS = 1  # after which a connection's thread ends
_SLOW_READER_SECONDS = 2  # for which one rank's long reply may hold up those of the others

_log = logging.getLogger("zcore")


def encode_reply(reply: Message) -> bytes:
    return wire.encode({"reply": reply})


@attrs.define(eq=False)
class _Link:
    """A connection from another process."""

    connection: socket.socket
    sender: int | None = None
    """Its rank, once it has shown the token."""
    head: bytearray = attrs.Factory(bytearray)
    """What has come of the greeting, or of the next message's frame and JSON."""
    is_owed_a_reply: bool = False
    may_be_given_up: bool = True
    """Whether a rank may close it and live on, as it does when any but a deferred request is not answered in time."""
    has_ended: bool = False
    thread: threading.Thread | None = None

    def read_head(self, flags: int = 0) -> bytearray:
        """With MSG_DONTWAIT it may raise BlockingIOError, and then goes on from there at the next call."""
        while missing := self._head_size() - len(self.head):
            if not (chunk := self.connection.recv(missing, flags)):
                raise ConnectionError("its connection closed")
            self.head += chunk
        head, self.head = self.head, bytearray()
        return head

    def read_message(self, flags: int = 0) -> tuple[Message, int]:
        """Likewise. Returns it with the size of its bytes, which have yet to be read."""
        head = self.read_head(flags)
        return json.loads(head[FRAME.size :]), FRAME.unpack_from(head)[1]

    def _head_size(self) -> int:
        if self.sender is None:
            return GREETING.size
        return FRAME.size + (FRAME.unpack_from(self.head)[0] if len(self.head) >= FRAME.size else 0)


class Server:
    """`handlers` and `deferring` have what other ranks may ask of this one, by verb."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self.handlers: dict[str, Handler] = {}
        self.deferring: dict[str, DeferringHandler] = {}
        self.on_hang_up: Callable[[int], None] = lambda rank: None
        self.token = secrets.token_bytes(32)
        """Only who knows it may ask anything."""
        self.is_listening = False
        self._rank, self._device = rank, device
        self._links: set[_Link] = set()
        self._strangers: dict[_Link, float] = {}  # those that have yet to greet, each with its deadline
        self._soon: deque[Callable[[], object]] = deque()
        self._watcher: threading.Thread | None = None

    def listen(self, host: str) -> int:
        """Returns the port."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self._wake, self._woken = socket.socketpair()
        for each in (self._listener, self._wake, self._woken):
            each.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        self._selector.register(self._woken, selectors.EVENT_READ, functools.partial(self._woken.recv, 4096))
        self.is_listening = True
        self._watcher = engine_thread(self._device, self._watch)
        self._watcher.start()
        return self._listener.getsockname()[1]

    def call_soon(self, work: Callable[[], object]) -> None:
        """Have the watcher do some work, after all that it was given before. With no watcher, it is done now."""
        if self._watcher is None:
            work()
            return
        self._soon.append(work)
        if threading.current_thread() is not self._watcher:
            with contextlib.suppress(OSError):  # it is full, and so will wake the watcher anyway; or closed
                self._wake.send(b"!")

    def close(self) -> None:
        """Replies that are on their way still go out."""
        self.on_hang_up = lambda rank: None
        if self._watcher is not None and self.is_listening:
            self.call_soon(functools.partial(setattr, self, "is_listening", False))
            self._watcher.join(_SLOW_READER_SECONDS + 1)
            for link in list(self._links):
                with contextlib.suppress(OSError):
                    link.connection.shutdown(socket.SHUT_RD)
                if link.thread is not None:
                    link.thread.join(1)
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self.drop_sockets()
        self.handlers.clear()
        self.deferring.clear()

    def drop_sockets(self) -> None:
        """Close this process's descriptors, which does nothing to those of a parent."""
        if self._watcher is not None:
            self.is_listening = False
            self._selector.close()
            for each in [self._listener, self._wake, self._woken, *(link.connection for link in list(self._links))]:
                each.close()
            self._soon.clear()

    # The watcher runs what follows, down to `_serve`.

    def _watch(self) -> None:
        while self.is_listening:
            ready = self._selector.select(0 if self._soon else _GREETING_SECONDS if self._strangers else None)
            for key, _ in ready:
                _logging_errors(key.data)
            for _ in range(len(self._soon)):
                _logging_errors(self._soon.popleft())
            for link in [link for link, deadline in self._strangers.items() if deadline < time.monotonic()]:
                self._end(link)

    def _accept(self) -> None:
        try:
            link = _Link(self._listener.accept()[0])
        except BlockingIOError:
            return
        except OSError:  # descriptors are short, so the caller waits
            time.sleep(RETRY_SECONDS)
            return
        self._links.add(link)
        self._strangers[link] = time.monotonic() + _GREETING_SECONDS
        self._take_on(link)
        link.connection.setblocking(True)
        link.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _take_on(self, link: _Link) -> None:
        self._selector.register(link.connection, selectors.EVENT_READ, functools.partial(self._read, link))

    def _read(self, link: _Link) -> None:
        try:
            if link.sender is None:
                token, rank = GREETING.unpack(link.read_head(socket.MSG_DONTWAIT))
                if not hmac.compare_digest(token, self.token):
                    raise ConnectionRefusedError
                link.sender = rank
                del self._strangers[link]
            message, data_size = link.read_message(socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            self._end(link)
            return
        if message["verb"] in self.deferring:
            self._defer(link, message)
        else:
            self._selector.unregister(link.connection)
            self._hand_over(link, message, data_size)

    def _defer(self, link: _Link, message: Message) -> None:
        def reply(encoded: bytes) -> None:
            self.call_soon(functools.partial(self._send, link, encoded))

        assert link.sender is not None
        link.is_owed_a_reply, link.may_be_given_up = True, False
        try:
            self.deferring[message["verb"]](link.sender, message["request"], reply)
        except Exception as error:
            reply(wire.encode(self._error_message(link.sender, error)))

    def _send(self, link: _Link, encoded: bytes) -> None:
        link.is_owed_a_reply, sent = False, 0
        if link.has_ended:
            self._end(link)
            return
        with contextlib.suppress(OSError):  # the next read shows whether it has closed
            sent = link.connection.send(encoded, socket.MSG_DONTWAIT)
        if sent < len(encoded):
            sender = engine_thread(self._device, _send_rest, link.connection, memoryview(encoded)[sent:])
            sender.start()
            sender.join(_SLOW_READER_SECONDS)

    def _hand_over(self, link: _Link, message: Message, data_size: int) -> None:
        link.thread = engine_thread(self._device, self._serve, link, message, data_size)
        try:
            link.thread.start()
        except RuntimeError:  # threads are short, so the caller waits
            link.thread = None
            time.sleep(RETRY_SECONDS)
            self.call_soon(functools.partial(self._hand_over, link, message, data_size))

    def _end(self, link: _Link) -> None:
        """A rank that stops waiting for a reply says why next, so it is not taken for dead until the reply is due."""
        if not link.has_ended:
            link.has_ended = True
            self._selector.unregister(link.connection)
            self._strangers.pop(link, None)
            self._links.discard(link)
            link.connection.close()
        if link.sender is not None and not (link.is_owed_a_reply or link.may_be_given_up):
            self.on_hang_up(link.sender)

    def _serve(self, link: _Link, message: Message, data_size: int) -> None:
        """A connection's own thread. It gives the connection back to the watcher, also one that has closed."""
        poll, deferred = select.poll(), None
        with contextlib.suppress(OSError, ValueError):  # the second, if it has been closed here
            poll.register(link.connection, select.POLLIN)
            while deferred is None:
                self._answer(link, message, wire.read(link.connection, data_size))
                if not poll.poll(1000 * _QUIET_SECONDS):
                    break
                message, data_size = link.read_message()
                deferred = message if message["verb"] in self.deferring else None
        self.call_soon(functools.partial(self._take_on, link))
        if deferred is not None:
            self.call_soon(functools.partial(self._defer, link, deferred))

    def _answer(self, link: _Link, message: Message, data: bytearray) -> None:
        assert link.sender is not None
        link.may_be_given_up = True
        try:
            reply, buffers = self.handlers[message["verb"]](link.sender, message["request"], data)
        except Exception as error:
            wire.send(link.connection, self._error_message(link.sender, error))
        else:
            wire.send(link.connection, {"reply": reply}, buffers)

    def _error_message(self, sender: int, error: Exception) -> Message:
        unexpected = f"rank {self._rank} failed to answer rank {sender}: {error!r}"
        return {"error": str(error) if isinstance(error, ZcoreError) else unexpected}


def _send_rest(connection: socket.socket, rest: memoryview) -> None:
    with contextlib.suppress(OSError):
        connection.sendall(rest)


def _logging_errors(work: Callable[[], object]) -> None:
    """The watcher must live on, since no other thread would answer."""
    try:
        work()
    except Exception:
        _log.exception("Answering another rank:")
