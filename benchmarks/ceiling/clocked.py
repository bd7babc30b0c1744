"""Runs a job with a clock in its main loop: `clocked.py JOB ARG...`. The job's file is not changed.

It prints `imported`, waits for a line, and at the end prints the time of each iteration.
"""

import ast
import itertools
import json
import sys
import time
from pathlib import Path

ticks: list[int] = []


def tick() -> bool:
    ticks.append(time.perf_counter_ns())
    return True


def instrument(tree: ast.Module) -> ast.Module:
    """A tick at the top of the first loop after `start =` in main(), and one after the statement that holds it."""
    [main] = [node for node in tree.body if getattr(node, "name", "") == "main"]
    index = 1 + next(i for i, node in enumerate(main.body) if ast.unparse(node).startswith("start ="))
    loops = (ast.For, ast.While, ast.comprehension)
    index, loop = next(
        (i, node) for i in range(index, len(main.body)) for node in ast.walk(main.body[i]) if isinstance(node, loops)
    )
    call = ast.parse("_tick()").body[0]
    if isinstance(loop, ast.comprehension):
        loop.ifs.append(call.value)
    else:
        loop.body.insert(0, call)
    main.body.insert(index + 1, call)
    return tree


if __name__ == "__main__":
    del sys.argv[0]
    scope = {"__name__": "job", "_tick": tick}
    exec(compile(instrument(ast.parse(Path(sys.argv[0]).read_text())), sys.argv[0], "exec"), scope)
    print("imported", flush=True)
    input()
    scope["main"]()
    print(json.dumps([after - before for before, after in itertools.pairwise(ticks)]))
