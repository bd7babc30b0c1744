"""One request to an OpenAI-compatible endpoint. No proxy or redirect can take it anywhere else."""

import asyncio
import json
from pathlib import Path

import aiohttp

from gitmd.policy.agent import Agent

MAX_REPLY_BYTES = 1 << 16
MAX_KEY_BYTES = 4096
MAX_TOKENS = 256


class ChatError(Exception):
    """Its text is gitm's own, never the endpoint's."""


def _headers(agent: Agent) -> dict[str, str]:
    headers = {"Accept-Encoding": "identity"}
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


async def _post(agent: Agent, body: object) -> bytes:
    url, headers = f"{agent.url}/chat/completions", _headers(agent)
    try:
        async with (
            asyncio.timeout(agent.timeout),
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), auto_decompress=False) as session,
            session.post(url, json=body, headers=headers, allow_redirects=False) as reply,
        ):
            if reply.status != 200:
                raise ChatError(f"it answered with status {reply.status}")
            await reply.content.readexactly(MAX_REPLY_BYTES + 1)
    except asyncio.IncompleteReadError as whole:  # it ended within the limit
        return whole.partial
    except TimeoutError:
        raise ChatError(f"it did not answer in {agent.timeout:g} s") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise ChatError(f"it cannot be reached ({type(error).__name__})") from None
    raise ChatError(f"its answer has over {MAX_REPLY_BYTES} bytes")


def complete(agent: Agent, system: str, user: str, schema: object) -> str:
    body = {
        "model": agent.model,
        "messages": [{"role": "system", "content": system}, {"role": "user", "content": user}],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "proposal", "strict": True, "schema": schema},
        },
        "temperature": 0,
        "max_tokens": MAX_TOKENS,
    }
    try:
        text = json.loads(asyncio.run(_post(agent, body)))["choices"][0]["message"]["content"]
    except (ValueError, LookupError, TypeError, RecursionError):
        text = None
    if not isinstance(text, str):
        raise ChatError("its answer is not a chat completion")
    return text
