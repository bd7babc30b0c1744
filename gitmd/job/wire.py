"""The protocol of spank/wire.h, and a client for the calls whose arguments and results are JSON."""

import contextlib
import hashlib
import json
import os
import socket
import struct
import time
from collections.abc import Callable, Iterable
from typing import Any

VERSION = 1
MAX_BYTES = 4 << 20
MAX_REPLY_BYTES = 256 << 20
MAX_FIELDS = 1 << 17
_HEADER = struct.Struct("!4sII")

Message = dict[str, list[str]]


class WireError(Exception):
    pass


def run_id(token: str) -> str:
    """The token lets its holder report on the run, so only this is stored."""
    return hashlib.sha256(token.encode()).hexdigest()[:16]


def address(path: str) -> str:
    return "\0" + path[1:] if path.startswith("@") else path


def field(message: Message, key: str) -> str:
    return message.get(key, [""])[0]


def send(connection: socket.socket, op: str, **fields: Iterable[str]) -> None:
    pairs = [("op", op), *((key, value) for key, values in fields.items() for value in values)]
    payload = os.fsencode("".join([f"{key}={value}".replace("\0", "") + "\0" for key, value in pairs]))
    connection.sendall(_HEADER.pack(b"GITM", VERSION, len(payload)) + payload)


def _exactly(connection: socket.socket, size: int, deadline: float) -> bytes:
    data = bytearray()
    while len(data) < size:
        connection.settimeout(max(deadline - time.monotonic(), 0.001))
        if not (more := connection.recv(min(size - len(data), 1 << 16))):
            raise WireError("the other side hung up")
        data += more
    return bytes(data)


def frame(
    connection: socket.socket, timeout_s: float, limit: int = MAX_BYTES, expect: Callable[[int], object] = int
) -> bytes:
    """A message's bytes. `expect` hears their number before they are read."""
    deadline = time.monotonic() + timeout_s
    magic, version, size = _HEADER.unpack(_exactly(connection, _HEADER.size, deadline))
    if magic != b"GITM" or size > limit:
        raise WireError(f"not a gitm message of at most {limit} bytes")
    if version != VERSION:
        raise WireError(f"protocol version {version} is not supported; this side speaks {VERSION}")
    expect(size)
    return _exactly(connection, size, deadline)


def parse(payload: bytes) -> Message:
    if payload.count(0) > MAX_FIELDS:
        raise WireError(f"a message may have at most {MAX_FIELDS} fields")
    message: Message = {}
    for entry in os.fsdecode(payload).split("\0")[:-1]:
        key, _, value = entry.partition("=")
        message.setdefault(key, []).append(value)
    return message


def receive(connection: socket.socket, timeout_s: float, limit: int = MAX_BYTES) -> Message:
    return parse(frame(connection, timeout_s, limit))


def exchange(path: str, op: str, timeout_s: float, limit: int = MAX_BYTES, /, **fields: Iterable[str]) -> Message:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout_s)
        connection.connect(address(path))
        with contextlib.suppress(BrokenPipeError):  # a refusal may come before the request is read
            send(connection, op, **fields)
        return receive(connection, timeout_s, limit)


def call(path: str, op: str, timeout_s: float = 30, say: Callable[[str], object] = str, /, **arguments: object) -> Any:
    """`say` is given each warning."""
    try:
        reply = exchange(path, op, timeout_s, MAX_REPLY_BYTES, json=[json.dumps(arguments)])
        for warning in reply.get("say", []):
            say(warning)
        if field(reply, "op") == "error":
            raise WireError(field(reply, "why"))
        return json.loads(field(reply, "json"))
    except (OSError, ValueError, WireError) as error:
        cause = getattr(error, "strerror", None) or error
        raise WireError(str(cause) if path.startswith("@") else f"gitmd at {path}: {cause}") from None
