"""Requests from one rank to a thread on another.

These are plain sockets, because a wait in gloo can be neither interrupted nor timed out without breaking its
group, and does not notice that a sender has died. A message is JSON and raw bytes; nothing is unpickled.
"""

import contextlib
import errno
import hmac
import json
import os
import secrets
import socket
import struct
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.threads import engine_thread
from zcore._runtime.messages import FORKED

Message = dict[str, Any]
Buffers = Sequence[memoryview]
Handler = Callable[[int, Message, bytearray], tuple[Message, Buffers]]
"""Takes the sender, its request and its bytes. Returns the reply and its bytes."""

_FRAME = struct.Struct("!QQ")
_GREETING = struct.Struct("!32sI")
_GREETING_SECONDS = 10
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)  # these pass, and say nothing of another rank
_RETRY_SECONDS = 0.05


class Unreachable(ZcoreError):
    """A rank has died or does not answer."""

    def __init__(self, message: str, dead: bool = False) -> None:
        super().__init__(message)
        self.dead = dead


class Rpc:
    """One rank's end of all connections. `handlers` has what other ranks may ask of it, by verb."""

    def __init__(self, rank: int, directory: dist.Store, device: torch.device, timeout: float) -> None:
        self.handlers: dict[str, Handler] = {}
        self.on_hang_up: Callable[[int], None] = lambda rank: None
        self.after_reply: dict[str, Callable[[int], None]] = {}
        """By verb. It is given the sender, once the reply has gone out."""
        self._rank, self._directory, self._device, self._timeout = rank, directory, device, timeout
        self._token = secrets.token_bytes(32)  # only who can read the job's store may ask anything
        self._idle: defaultdict[int, list[socket.socket]] = defaultdict(list)
        self._serving: dict[socket.socket, threading.Thread] = {}
        self._listener: tuple[socket.socket, threading.Thread] | None = None
        self.inherited = False
        _all_rpcs.add(self)

    def listen(self, host: str) -> None:
        server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._listener = server, engine_thread(self._device, self._accept, server)
        self._listener[1].start()
        self._directory.set(f"address/{self._rank}", json.dumps([host, server.getsockname()[1], self._token.hex()]))

    def has_listened(self, rank: int) -> bool:
        return self._directory.check([f"address/{rank}"])

    def call(
        self,
        rank: int,
        verb: str,
        request: Message,
        *,
        send: Buffers = (),
        into: Buffers = (),
        timeout: float | None = None,
        lives: Callable[[], bool] | None = None,
    ) -> tuple[Message, bytearray]:
        """Run a rank's handler and return its reply. The reply's bytes go to `into` if that is given.

        With `lives`, the wait goes on after each `timeout` for as long as that says that the rank still answers.
        """
        if self.inherited:
            raise ZcoreError(FORKED)
        timeout = timeout or self._timeout
        connection = None
        try:
            try:
                connection = self._idle[rank].pop()
            except IndexError:
                connection = self._connect(rank, timeout)
            connection.settimeout(timeout)
            _send(connection, {"verb": verb, "request": request}, send)
            while lives is not None and not _has_data(connection):
                if not lives():
                    raise TimeoutError
            reply, data = _receive(connection, into)
        except BaseException as error:
            if connection is not None:
                connection.close()
            if isinstance(error, TimeoutError):
                raise Unreachable(f"rank {rank} has not answered for {timeout:.3g} s") from None
            if isinstance(error, OSError) and error.errno in _SHORTAGES:
                raise Unreachable(f"rank {self._rank} could not connect to rank {rank} ({error})") from None
            if isinstance(error, OSError):
                raise Unreachable(f"rank {rank} has died or left ({error})", dead=True) from None
            raise
        self._idle[rank].append(connection)
        if "error" in reply:
            raise ZcoreError(reply["error"])
        return reply["reply"], data

    def close(self) -> None:
        if self._listener is not None:
            (server, thread), self._listener = self._listener, None
            with contextlib.suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
            server.close()
            thread.join(1)
        self.on_hang_up = lambda rank: None
        for connection, thread in list(self._serving.items()):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RD)  # a reply that is on its way still goes out
            thread.join(1)
        for connections in self._idle.values():
            while connections:
                connections.pop().close()
        self.handlers.clear()

    def disown(self) -> None:
        """In a forked child, these sockets would take the parent's replies and hide its death."""
        self.inherited = self._listener is not None
        idle = [connection for connections in self._idle.values() for connection in connections]
        for each in [*idle, *self._serving, *(self._listener or ())[:1]]:
            each.close()

    def _connect(self, rank: int, timeout: float) -> socket.socket:
        deadline = time.monotonic() + timeout
        while not self.has_listened(rank):  # the store's own wait cannot be interrupted
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.005)
        host, port, token = json.loads(self._directory.get(f"address/{rank}"))
        while True:
            try:
                connection = socket.create_connection((host, port), timeout)
                break
            except OSError as error:
                if error.errno not in _SHORTAGES or time.monotonic() > deadline:
                    raise
                time.sleep(_RETRY_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(_GREETING.pack(bytes.fromhex(token), self._rank))
        return connection

    def _accept(self, server: socket.socket) -> None:
        """Only closing ends it. While descriptors or threads are short, callers wait."""
        connection = None
        while self._listener is not None:
            try:
                connection = connection or server.accept()[0]
                thread = self._serving[connection] = engine_thread(self._device, self._serve, connection)
                thread.start()
                connection = None
            except (OSError, RuntimeError):
                if connection is not None:
                    del self._serving[connection]
                if self._listener is not None:
                    time.sleep(_RETRY_SECONDS)

    def _serve(self, connection: socket.socket) -> None:
        sender = None
        with connection, contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(_GREETING_SECONDS)
            token, rank = _GREETING.unpack(_read(connection, _GREETING.size))
            if hmac.compare_digest(token, self._token):
                sender = rank
                connection.settimeout(None)
                while True:
                    self._answer(connection, rank)
        del self._serving[connection]
        if sender is not None:
            self.on_hang_up(sender)

    def _answer(self, connection: socket.socket, sender: int) -> None:
        message, data = _receive(connection, ())
        try:
            reply, buffers = self.handlers[message["verb"]](sender, message["request"], data)
        except ZcoreError as error:
            _send(connection, {"error": str(error)}, ())
        except Exception as error:
            _send(connection, {"error": f"rank {self._rank} failed to answer rank {sender}: {error!r}"}, ())
        else:
            _send(connection, {"reply": reply}, buffers)
        finally:
            if (after := self.after_reply.get(message["verb"])) is not None:
                after(sender)


_all_rpcs: "weakref.WeakSet[Rpc]" = weakref.WeakSet()


def _disown_all() -> None:
    for rpc in _all_rpcs:
        rpc.disown()


os.register_at_fork(after_in_child=_disown_all)


def _send(connection: socket.socket, message: Message, buffers: Buffers) -> None:
    text = json.dumps(message).encode()
    connection.sendall(_FRAME.pack(len(text), sum(buffer.nbytes for buffer in buffers)) + text)
    for buffer in buffers:
        connection.sendall(buffer)


def _has_data(connection: socket.socket) -> bool:
    """Wait for it, up to the connection's timeout."""
    try:
        connection.recv(1, socket.MSG_PEEK)
    except TimeoutError:
        return False
    return True


def _receive(connection: socket.socket, into: Buffers) -> tuple[Message, bytearray]:
    text_size, data_size = _FRAME.unpack(_read(connection, _FRAME.size))
    message = json.loads(_read(connection, text_size))
    if not into or "error" in message:
        return message, _read(connection, data_size)
    expected = sum(buffer.nbytes for buffer in into)
    if expected != data_size:
        raise ZcoreError(f"Another rank sent {data_size} bytes of a tensor that has {expected} here.")
    for buffer in into:
        _fill(connection, buffer)
    return message, bytearray()


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    _fill(connection, memoryview(data))
    return data


def _fill(connection: socket.socket, buffer: memoryview) -> None:
    while buffer.nbytes:
        count = connection.recv_into(buffer)
        if not count:
            raise ConnectionError("its connection closed")
        buffer = buffer[count:]
