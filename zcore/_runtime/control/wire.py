"""What travels between ranks' sockets: a greeting, and then messages of JSON and raw bytes. Nothing is unpickled."""

import json
import socket
import struct
from collections.abc import Sequence
from typing import Any

from zcore._kernel.errors import ZcoreError

Message = dict[str, Any]
Buffers = Sequence[memoryview]

GREETING = struct.Struct("!32sI")
"""The token of the rank that is called, and the rank that calls."""
FRAME = struct.Struct("!QQ")
"""The sizes of a message's JSON and of its bytes."""


def encode(message: Message, data_size: int = 0) -> bytes:
    """All of a message but its bytes."""
    text = json.dumps(message).encode()
    return FRAME.pack(len(text), data_size) + text


def send(connection: socket.socket, message: Message, buffers: Buffers = ()) -> None:
    connection.sendall(encode(message, sum(buffer.nbytes for buffer in buffers)))
    for buffer in buffers:
        connection.sendall(buffer)


def receive(connection: socket.socket, into: Buffers) -> tuple[Message, bytearray]:
    """Its bytes go to `into` if that is given."""
    text_size, data_size = FRAME.unpack(read(connection, FRAME.size))
    message = json.loads(read(connection, text_size))
    if not into or "error" in message:
        return message, read(connection, data_size)
    expected = sum(buffer.nbytes for buffer in into)
    if expected != data_size:
        raise ZcoreError(f"Another rank sent {data_size} bytes of a tensor that has {expected} here.")
    for buffer in into:
        _fill(connection, buffer)
    return message, bytearray()


def read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    _fill(connection, memoryview(data))
    return data


def _fill(connection: socket.socket, buffer: memoryview) -> None:
    while buffer.nbytes:
        count = connection.recv_into(buffer)
        if not count:
            raise ConnectionError("its connection closed")
        buffer = buffer[count:]
