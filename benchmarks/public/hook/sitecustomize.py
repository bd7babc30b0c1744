"""Runs in a benchmarked program's own Python, before the program, with gitm or without.

It imports the program's large libraries, reports its process id, and waits for its turn on the GPU. CUDA has not
started by then, so neither the driver nor gitmd's collector knows of the waiting process.
"""

import os
import sys

VARIABLE = "BENCH_PUBLIC_HOOK"
_THROUGH_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


def _import(names):
    was_set = _THROUGH_NVML in os.environ
    os.environ.setdefault(_THROUGH_NVML, "1")  # a library that asks whether there is a GPU must not start CUDA
    try:
        for name in names:
            __import__(name)
    finally:
        if not was_set:
            del os.environ[_THROUGH_NVML]


def _compile_outermost_modules():
    """As a user would by hand."""
    import torch

    inside = []

    def outermost(module, *args, _call=torch.nn.Module.__call__, **kwargs):
        if torch.compiler.is_compiling() or inside or not module._modules:
            return _call(module, *args, **kwargs)
        if module._compiled_call_impl is None:
            module.compile(mode="reduce-overhead")
        inside.append(module)
        try:
            return _call(module, *args, **kwargs)
        finally:
            inside.pop()

    torch.nn.Module.__call__ = outermost


def _wait(address):
    import socket

    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        link.sendall(b"%d" % os.getpid())
        if not link.recv(1):
            raise ConnectionError("the benchmark has ended")


def _start():
    import json

    order = json.loads(os.environ[VARIABLE])
    if sys.orig_argv[1:] == order["arguments"]:  # gitm's own commands inherit the variable too
        del os.environ[VARIABLE]
        _import(order["imports"])
        if order["compile"]:
            _compile_outermost_modules()
        _wait(order["address"])


if VARIABLE in os.environ:
    try:
        _start()
    except BaseException:  # Python would go on, and the program would use the GPU out of turn
        sys.excepthook(*sys.exc_info())
        os._exit(1)
