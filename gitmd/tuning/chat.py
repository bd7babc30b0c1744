"""One request to an OpenAI-compatible endpoint. No proxy or redirect can take it anywhere else."""

import contextlib
import http.client
import json
import socket
import threading
from pathlib import Path
from urllib.parse import urlsplit

from gitmd.policy.agent import Agent

MAX_REPLY_BYTES = 1 << 16
MAX_KEY_BYTES = 4096
MAX_TOKENS = 256


class ChatError(Exception):
    """Its text is gitm's own, never the endpoint's."""


def _headers(agent: Agent) -> dict[str, str]:
    headers = {"Content-Type": "application/json"}
    if agent.api_key_file:
        try:
            with Path(agent.api_key_file).open("rb") as file:
                key = file.read(MAX_KEY_BYTES + 1).strip()
        except OSError as error:
            raise ChatError(f"its api_key_file cannot be read ({error.strerror})") from None
        if not 0 < len(key) <= MAX_KEY_BYTES or not (key.isascii() and key.decode().isprintable()):
            raise ChatError(f"its api_key_file should be one line of up to {MAX_KEY_BYTES} characters")
        headers["Authorization"] = f"Bearer {key.decode()}"
    return headers


def _post(agent: Agent, body: object) -> bytes:
    url, headers, late = urlsplit(agent.url), _headers(agent), threading.Event()
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection

    def hang_up(link: socket.socket) -> None:
        """A socket's time-out is for each read, and a slow answer is many."""
        late.set()
        with contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)

    try:
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(contextlib.closing(kind(url.netloc, timeout=agent.timeout)))
            connection.connect()
            timer = threading.Timer(agent.timeout, hang_up, [connection.sock])
            timer.daemon = True
            timer.start()
            stack.callback(timer.cancel)
            connection.request("POST", f"{url.path}/chat/completions", json.dumps(body), headers)
            reply = stack.enter_context(connection.getresponse())
            data = reply.read(MAX_REPLY_BYTES + 1)
    except (OSError, ValueError, http.client.HTTPException) as error:
        if not late.is_set() and not isinstance(error, TimeoutError):
            raise ChatError(f"it cannot be reached ({type(error).__name__})") from None
        late.set()
    if late.is_set():
        raise ChatError(f"it did not answer in {agent.timeout:g} s")
    if reply.status != 200:
        raise ChatError(f"it answered with status {reply.status}")
    if len(data) > MAX_REPLY_BYTES:
        raise ChatError(f"its answer has over {MAX_REPLY_BYTES} bytes")
    return data


def complete(agent: Agent, system: str, user: str, schema: object) -> str:
    body = {
        "model": agent.model,
        "messages": [{"role": "system", "content": system}, {"role": "user", "content": user}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "proposal", "schema": schema}},
        "temperature": 0,
        "max_tokens": MAX_TOKENS,
    }
    try:
        text = json.loads(_post(agent, body))["choices"][0]["message"]["content"]
    except (ValueError, LookupError, TypeError, RecursionError):
        text = None
    if not isinstance(text, str):
        raise ChatError("its answer is not a chat completion")
    return text
