"""`gitm doctor`: checks each link of the chain, and names the fix."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gitmd.cli import place
from gitmd.gate.sandbox import Sandbox, Unavailable
from gitmd.job import calibration, install, wire
from gitmd.telemetry.allocation import allocated
from gitmd.telemetry.datasheets import datasheet
from gitmd.telemetry.nvml import Nvml
from gitmd.telemetry.peaks import PeakFile, Peaks


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "note", "problem"]  # a note: gitm works, with less
    detail: str


def _parts() -> Check:
    missing = [path for path in (install.LAUNCHER, install.COLLECTOR, install.PRELOAD) if not os.access(path, os.R_OK)]
    if missing:
        return Check("parts", "problem", f"cannot read {missing[0]}; run `make`, or install gitm again")
    return Check("parts", "ok", f"launcher, collector and preload library in {os.path.dirname(install.LAUNCHER)}")


def _ledger() -> Iterator[Check]:
    try:
        with place.connect() as path:
            said = wire.call(path, "hello", 5)
    except wire.WireError as error:
        yield Check("ledger", "problem", str(error) + ("; is gitmd running?" if place.daemon_socket() else ""))
        return
    embedded = path[0] == "@"
    yield Check("ledger", "ok", f"embedded, in {place.home()}" if embedded else f"gitmd {said['version']} at {path}")
    remedy = "`gitm doctor --measure-peaks` measures them" if embedded else "gitmd measures them when the node is idle"
    for model, peaks in said.get("peaks", {}).items():
        if peaks:
            yield _peaks(model, Peaks(**peaks))
        else:
            yield Check(
                "peaks", "note", f"{model}: {'from its datasheet' if datasheet(model) else 'unknown'}; {remedy}"
            )


def _peaks(model: str, peaks: Peaks) -> Check:
    rates = (f"{name} {rate / 1e12:.3g} {'TB' if name == 'dram' else 'TFLOP'}/s" for name, rate in peaks.rates.items())
    rest = "" if peaks.complete else "; arithmetic needs cuBLAS: install gitm[cublas]"
    return Check("peaks", "ok" if peaks.complete else "note", f"{model}: measured {', '.join(rates)}{rest}")


def measure_peaks() -> Iterator[Check]:
    """On one idle GPU of each model, for the ledger in GITM_HOME. It yields only what went wrong."""
    nvml, allotted = Nvml(), os.environ.keys() & {"SLURM_STEP_GPUS", "SLURM_JOB_GPUS"}
    gpus = allocated(nvml.gpus, os.environ)
    if not gpus:
        yield Check("measure", "problem", f"no GPU ({nvml.absence if not nvml.gpus else 'none is allocated'})")
    elif not allotted and calibration.steps_run():
        yield Check("measure", "problem", "jobs may hold this node's GPUs; run it under `srun --gres=gpu:1`")
    elif place.daemon_socket():
        yield Check("measure", "problem", "gitmd keeps this node's peaks; as its user, set GITM_HOME to its state_dir")
    else:
        for model in dict.fromkeys(gpu.model for gpu in gpus):
            obstacles = {gpu: nvml.state(gpu.uuid).obstacle for gpu in gpus if gpu.model == model}
            gpu = min(obstacles, key=lambda gpu: bool(obstacles[gpu]))
            try:
                if obstacles[gpu]:
                    raise calibration.NotMeasured(obstacles[gpu])
                place.home().mkdir(0o700, parents=True, exist_ok=True)
                PeakFile(place.home()).put(model, calibration.result(calibration.start_probe(gpu)))
            except (calibration.NotMeasured, OSError) as error:
                yield Check("measure", "problem", f"{model}: {error}")


def _gpus() -> Check:
    nvml = Nvml()
    if not nvml.gpus:
        return Check("gpu", "note", f"none ({nvml.absence}); bottlenecks are unknown here, and host levers still work")
    gpu = nvml.gpus[0]
    counters = "with" if nvml.gpm(gpu.uuid).supported else "without"
    return Check("gpu", "ok", f"{len(nvml.gpus)} x {gpu.model}, driver {gpu.driver}, {counters} GPM metrics")


def _tracing() -> Check:
    other = os.environ.get("CUDA_INJECTION64_PATH", install.COLLECTOR)
    if other != install.COLLECTOR:
        return Check("tracing", "note", f"CUDA_INJECTION64_PATH names {other}; unset it to let gitm trace")
    return Check("tracing", "ok", "no other tool holds CUDA_INJECTION64_PATH")


def _sandbox() -> Check:
    with tempfile.TemporaryDirectory() as folder:
        try:
            sandbox = Sandbox(os.getcwd(), dict(os.environ))
            outcome = sandbox.run(["/bin/sh", "-c", ":"], {}, Path(folder, "run"), Path(folder, "cache"), 10)
            why = f"a shell in it exits with {outcome.status}" if outcome.status else None
        except Unavailable as error:
            why = str(error)
    if why:
        return Check("sandbox", "note", f"none ({why}); trials need Linux 5.12 and unprivileged user namespaces")
    return Check("sandbox", "ok", "trials can run in this folder")


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _slurm() -> Iterator[Check]:
    if not shutil.which("srun") or not (config := _output("scontrol", "show", "config")):
        yield Check("slurm", "note", "no cluster answers; `gitm run` and `gitm tune` work without one")
        return
    line = place.plugstack_line() or ""
    if "--gitm=" not in _output("srun", "--help"):
        fix = (
            "rebuild it for this Slurm release" if line else "add `optional PATH/gitm.so socket=PATH` to plugstack.conf"
        )
        yield Check("shim", "problem", f"srun does not load gitm.so; {fix}")
    elif line.startswith("required"):
        yield Check("shim", "problem", "it is `required`, so a Slurm upgrade can stop slurmd; make it `optional`")
    else:
        yield Check("shim", "ok", line or "srun offers --gitm")
    if line and not os.path.exists(place.site_socket()):
        yield Check("daemon", "note", f"no {place.site_socket()} here; gitmd must run on every compute node")
    for hook in ("Prolog", "Epilog"):
        if re.search(rf"^{hook}(\[\d+\])? *= */", config, re.MULTILINE):
            yield Check(hook.lower(), "ok", f"set; it should run gitm-{hook.lower()}")
        else:
            yield Check(
                hook.lower(), "note", f"none; set {hook}=PATH/gitm-{hook.lower()} so that gitmd knows job owners"
            )


def checks() -> list[Check]:
    return [_parts(), *_ledger(), _gpus(), _tracing(), _sandbox(), *_slurm()]
