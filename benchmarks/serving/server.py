"""An OpenAI-compatible decode server: this front end, and engine.py as its worker process.

The model `eager` launches each kernel; `graphs` is the same one, replayed as a CUDA graph.
"""

import asyncio
import contextlib
import json
import sys
import zlib
from pathlib import Path

from aiohttp import web

SLOTS, CONTEXT = 4, 512
MODELS = ("eager", "graphs")


async def main():
    program, pipe = Path(__file__).with_name("engine.py"), asyncio.subprocess.PIPE
    engine = await asyncio.create_subprocess_exec(
        sys.executable, program, f"{SLOTS}", f"{CONTEXT}", stdin=pipe, stdout=pipe
    )
    free, tokens = asyncio.Queue(), [asyncio.Queue() for _ in range(SLOTS)]
    for slot in range(SLOTS):
        free.put_nowait(slot)

    async def complete(request):
        body = await request.json()
        prompt, wanted = [zlib.crc32(word.encode()) for word in body["prompt"].split()], body["max_tokens"]
        if body["model"] not in MODELS or not (prompt and 0 < wanted <= CONTEXT - len(prompt)):
            raise web.HTTPBadRequest
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        slot = await free.get()
        engine.stdin.write(json.dumps([slot, prompt, wanted, body["model"] == "graphs"]).encode() + b"\n")
        for made in range(1, wanted + 1):
            event = {"choices": [{"text": f" {await tokens[slot].get()}", "finish_reason": None}]}
            if made == wanted:
                event["choices"][0]["finish_reason"] = "length"
                event["usage"] = {"prompt_tokens": len(prompt), "completion_tokens": wanted}
            with contextlib.suppress(ConnectionError):
                await response.write(f"data: {json.dumps(event)}\n\n".encode())
        free.put_nowait(slot)
        return response

    async def models(_):
        return web.json_response({"data": [{"id": name} for name in MODELS]})

    if await engine.stdout.readline():
        application = web.Application()
        application.add_routes([web.post("/v1/completions", complete), web.get("/v1/models", models)])
        await (runner := web.AppRunner(application, access_log=None)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        async for line in engine.stdout:
            for slot, token in json.loads(line):
                tokens[slot].put_nowait(token)
    sys.exit(f"the engine ended with status {await engine.wait()}")


asyncio.run(main())
