"""Requests from one rank to a thread on another.

These are plain sockets, because a wait in gloo can be neither interrupted nor timed out without breaking its
group, and does not notice that a sender has died.
"""

import errno
import json
import os
import socket
import time
import weakref
from collections import defaultdict
from collections.abc import Callable

import torch
import torch.distributed as dist

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control import wire
from zcore._runtime.control.server import RETRY_SECONDS, Server
from zcore._runtime.control.wire import GREETING, Buffers, Message
from zcore._runtime.messages import FORKED

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)  # these pass, and say nothing of another rank


class Unreachable(ZcoreError):
    """A rank has died or does not answer."""

    def __init__(self, message: str, dead: bool = False) -> None:
        super().__init__(message)
        self.dead = dead


class Rpc:
    """One rank's end of all connections. `handlers` has what other ranks may ask of it, by verb."""

    def __init__(self, rank: int, directory: dist.Store, device: torch.device, timeout: float) -> None:
        self.server = Server(rank, device)
        self.handlers = self.server.handlers
        self._rank, self._directory, self._timeout = rank, directory, timeout
        self._idle: defaultdict[int, list[socket.socket]] = defaultdict(list)
        self._addresses: dict[int, tuple[str, int, str]] = {}  # each rank's host, port and token
        self.inherited = False
        _all_rpcs.add(self)

    def listen(self, host: str) -> None:
        """The token goes through the job's store, so only who can read that may ask anything."""
        address = [host, self.server.listen(host), self.server.token.hex()]
        self._directory.set(f"address/{self._rank}", json.dumps(address))

    def has_listened(self, rank: int) -> bool:
        """Its address is then kept, because the store may be in rank 0's process, and end with it."""
        key = f"address/{rank}"
        try:
            if rank not in self._addresses and self._directory.check([key]):
                self._addresses[rank] = json.loads(self._directory.get(key))
        except dist.DistError as error:
            raise Unreachable(f"rank {rank} cannot be looked up, because the job's store has gone ({error})") from None
        return rank in self._addresses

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
            wire.send(connection, {"verb": verb, "request": request}, send)
            while lives is not None and not _has_data(connection):
                if not lives():
                    raise TimeoutError
            reply, data = wire.receive(connection, into)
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
        self.server.close()
        self._close_idle()

    def disown(self) -> None:
        """In a forked child, these sockets would take the parent's replies and hide its death."""
        self.inherited |= self.server.is_listening
        self.server.drop_sockets()
        self._close_idle()

    def _close_idle(self) -> None:
        for connections in list(self._idle.values()):
            while connections:
                connections.pop().close()

    def _connect(self, rank: int, timeout: float) -> socket.socket:
        deadline = time.monotonic() + timeout
        while not self.has_listened(rank):  # the store's own wait cannot be interrupted
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.005)
        host, port, token = self._addresses[rank]
        while True:
            try:
                connection = socket.create_connection((host, port), timeout)
                break
            except OSError as error:
                if error.errno not in _SHORTAGES or time.monotonic() > deadline:
                    raise
                time.sleep(RETRY_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(GREETING.pack(bytes.fromhex(token), self._rank))
        return connection


_all_rpcs: "weakref.WeakSet[Rpc]" = weakref.WeakSet()


def _disown_all() -> None:
    for rpc in _all_rpcs:
        rpc.disown()


os.register_at_fork(after_in_child=_disown_all)


def _has_data(connection: socket.socket) -> bool:
    """Wait for it, up to the connection's timeout."""
    try:
        connection.recv(1, socket.MSG_PEEK)
    except TimeoutError:
        return False
    return True
