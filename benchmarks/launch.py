"""What a replay adds to `srun true`: interleaved runs in random order, on three private clusters."""

import contextlib
import json
import random
import shutil
import signal
import socket
import statistics
import tempfile
import threading
import time
from pathlib import Path

from benchmarks import record
from demo.cluster import BIN, Cluster, Daemon

ROUNDS = 100
FAULT_ROUNDS = 10
MODULES = 500
# Its trial reads a large project's code, PyTorch and transformers, all of which each launch checks.
LARGE_TRIAL = f"""import os, torch, transformers.models.gpt2.configuration_gpt2
for number in range({MODULES}):
    __import__(f"project.module{{number}}")
open("result", "w").write("done")
print("seconds=" + os.environ.get("SECONDS_TAKEN", "2"))
"""
LARGE_POLICY = """version: 1
name: large
trial: {command: python large.py, seconds: 'seconds=(.+)'}
knobs: [{env: SECONDS_TAKEN, values: [1]}]
levers: {allow: []}
"""
DEMO = Path(__file__).parents[1] / "demo"


def babble(path: Path) -> None:
    path.unlink()
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as connection:
                connection.recv(1 << 16)
                connection.sendall(random.randbytes(4096))


def main() -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        daemon = Daemon(folder).start()
        stack.callback(daemon.stop)
        plain = stack.enter_context(Cluster(folder / "plain", None))
        bare = stack.enter_context(Cluster(folder / "bare", daemon.socket, hooks=False))
        site = stack.enter_context(Cluster(folder / "site", daemon.socket))
        for name in ("smooth.py", "smooth.yaml"):
            shutil.copy(DEMO / name, folder)
        env = {"PATH": f"{BIN}:{site.environment['PATH']}", "XDG_CACHE_HOME": str(folder)}
        # `true` gets real settings to replay, proved by the demo's trial.
        site.run("srun", "gitm", "tune", "--policy", "smooth.yaml", "true", env=env, cwd=folder, check=True)
        (folder / "project").mkdir()
        for number in range(MODULES):
            (folder / f"project/module{number}.py").write_text(f"NUMBER = {number}\n")
        (folder / "large.py").write_text(LARGE_TRIAL)
        (folder / "large.yaml").write_text(LARGE_POLICY)
        tune = ("srun", "gitm", "tune", "--policy", "large.yaml", "true")
        site.run(*tune, env=env, cwd=folder, check=True, timeout=600)

        replay = ["--gitm=replay", "--gitm-policy=smooth.yaml"]
        arms = {
            "no gitm installed": (plain, []),
            "shim, not opted in": (bare, []),
            "shim, replay": (bare, replay),
            "shim and hooks, not opted in": (site, []),
            "shim and hooks, replay": (site, replay),
            "shim and hooks, on": (site, ["--gitm-policy=smooth.yaml"]),
            "shim and hooks, replay, large project": (site, ["--gitm=replay", "--gitm-policy=large.yaml"]),
        }
        samples: dict[str, list[float]] = {name: [] for name in arms}
        rng = random.Random(0)

        def srun_ms(cluster: Cluster, options: list[str], pause_s: float = 0.1) -> float:
            time.sleep(pause_s)  # the last job's epilog
            started = time.perf_counter()
            # No timeout: with one, Python polls for the end of the process in growing steps.
            cluster.run("srun", *options, "true", env=env, cwd=folder, check=True, timeout=None)
            return round((time.perf_counter() - started) * 1000, 2)

        for _ in range(ROUNDS):
            for name in rng.sample(list(arms), len(arms)):
                samples[name].append(srun_ms(*arms[name]))
        runs = json.loads(site.run("gitm", "ledger", "runs", "--json").stdout)[2:]
        if len(runs) != 4 * ROUNDS or not all(run["settings"] and all(run["applied"].values()) for run in runs):
            raise SystemExit("not every timed run was a replay")
        daemon.process.send_signal(signal.SIGSTOP)
        samples["gitmd hung"] = [srun_ms(site, replay, 0.4) for _ in range(FAULT_ROUNDS)]
        daemon.process.kill()
        daemon.process.wait()
        samples["gitmd dead"] = [srun_ms(site, replay) for _ in range(FAULT_ROUNDS)]
        threading.Thread(target=babble, args=(daemon.socket,), daemon=True).start()
        samples["gitmd garbled"] = [srun_ms(site, replay) for _ in range(FAULT_ROUNDS)]
        slurm = site.run("srun", "--version").stdout.strip()

    medians = {name: round(statistics.median(times), 1) for name, times in samples.items()}
    for name, median in medians.items():
        print(f"{name:<30}{median:6.1f} ms")
    record.save("launch", {"machine": record.machine(), "slurm": slurm, "median_ms": medians, "samples_ms": samples})


if __name__ == "__main__":
    main()
