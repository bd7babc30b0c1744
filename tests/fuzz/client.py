"""Builds client.c, and the folder that it runs in."""

import struct
import subprocess
from pathlib import Path

_ANSWER = b"op=answer\nset=A=1\nset=MINE=2\nown=GITM_SPOOL=/s\nown=GITM_LOADS=/x\nsay=hello\narg=x"
_QUESTION = b"op=question\nenv=MINE\nfile=job.sh\nprogram=job.sh\npattern=*.sh\npython=python3\npython=job.sh\n"
SEEDS = [
    _ANSWER,
    b"GITM" + struct.pack("!II", 1, len(_ANSWER) + 1) + _ANSWER.replace(b"\n", b"\0") + b"\0",
    _QUESTION + b"packages=torch jax\nprivate=lib\nreadable=bin\n\n" + _ANSWER,
    b"#!/usr/bin/env python3\n#SBATCH -N1\n${MINE} $PATH env['x'] ${oc.env:A} a.py b.yaml 12345\n" + _QUESTION,
    b"\x7fELF\0MINE\0" + _QUESTION,
    b"op=error\nwhy=no",
]


def build(folder, *compiler):
    (folder / "lib/python3.11/site-packages/torch-2.1.dist-info").mkdir(parents=True)
    (folder / "bin").mkdir()
    (folder / "bin/python3").touch(0o755)
    (folder / "pyvenv.cfg").write_text("include-system-site-packages = true\n")
    flags = ["-g", "-O1", "-D_GNU_SOURCE", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run([*compiler, *flags, Path(__file__).with_suffix(".c"), "-o", folder / "client"], check=True)
    return folder / "client"
