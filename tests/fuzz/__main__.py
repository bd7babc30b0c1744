"""python -m tests.fuzz TARGET SECONDS: guided by coverage. `client` needs clang and its runtime, the others atheris.

An input that fails is saved in the working directory.
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fuzz import client
from tests.fuzz.mutate import mutate


def options(folder, seeds, seconds):
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    return [str(corpus), f"-max_total_time={seconds}", "-timeout=30", f"-artifact_prefix={Path.cwd()}/"]


def fuzz(name, seconds, folder):
    if name == "client":
        program = client.build(folder, "clang", "-fsanitize=fuzzer", "-DLIBFUZZER")
        return subprocess.run([program, *options(folder, client.SEEDS, seconds)], cwd=folder).returncode
    if child := os.fork():  # libFuzzer exits without clearing up
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    import atheris

    with atheris.instrument_imports(include=["gitmd"]):
        from tests.fuzz.targets import TARGETS

    def mutator(data, limit, seed):
        return mutate(data, random.Random(seed))[:limit] if seed % 4 else atheris.Mutate(data, limit)

    with TARGETS[name](folder) as (seeds, function):
        atheris.Setup([name, *options(folder, seeds, seconds)], function, custom_mutator=mutator)
        atheris.Fuzz()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as place:
        sys.exit(fuzz(sys.argv[1], int(sys.argv[2]), Path(place)))
