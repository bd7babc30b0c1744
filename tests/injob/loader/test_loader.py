"""The loader lever in real PyTorch: on the CPU here, and on the GPU under `make test-gpu`."""

import json
import os
import signal

import pytest

from demo.cluster import wait_for
from gitmd.injob.loader import openmp
from gitmd.injob.shared import resource_limits, spool_names
from tests.injob.loading import check_served, compare
from tests.injob.runtime import DEVICES, on_the_cpu

STANDS_BACK = {
    "endless_sampler": "cannot be foreseen",
    "flushed_denormals": "denormal",
    "counter": "changes state",
    "collate_with_state": "changes state",
    "hidden_counter": "holds a count",
    "cached": "keeps a cache",
    "edits_its_rows": "changes state",
    "edits_shared_rows": "die",
    "open_file": "FileIO",
    "database": "Connection",
    "chained_beside_the_programs": "that the program also draws from",
    "spawns_generators": "Generator",
    "pid": "getpid",
    "clock": "time.time",
    "aliased_tensor": "share memory",
    "aliased_rows": "share memory",
    "whole_container": "large container",
    "large_new_file": "large file that is new",
    "masked_arrays": "such as a masked one",
    "prints_through_map": "print as a value",
    "iterable": "",
    "on_the_device": "",
}
GATED = """
import os, sys, time, torch
sys.modules["_gitm.shared.resource_limits"]._cpus = lambda: 2
sys.modules["_gitm.gate.scheduler"].Turns.can_afford = lambda *_: True
while True:
    for step, batch in enumerate(torch.utils.data.DataLoader(range(40_000), batch_size=8)):
        assert batch.tolist() == list(range(8 * step, 8 * step + 8))
        time.sleep(0.005)
        if any(name.startswith("verdict.") for name in os.listdir(os.environ["GITM_SPOOL"])):
            sys.exit()
"""
SPINNING = """
import os, threading, time, torch
from gitmd.injob.loader.openmp import without_spinning

def work(patience):
    torch.set_num_threads(2)
    before = set(os.listdir("/proc/self/task"))
    torch.ones(1 << 20).sum()
    [helper] = set(os.listdir("/proc/self/task")) - before
    for _ in range(patience):
        time.sleep(0.01)
        if (state := open(f"/proc/self/task/{helper}/stat").read().split()[2]) == "S":
            break
    print(state, flush=True)

def fork(patience):
    if not os.fork():
        (thread := threading.Thread(target=work, args=[patience])).start()
        thread.join()
        os._exit(0)
    os.wait()

fork(10)
with without_spinning():
    fork(1000)
"""
WEIGHED = """
import sys, torch
from types import SimpleNamespace
from _gitm.gate import live_gate as live, scheduler as turns
from _gitm.loader import lever as loader
now, order = [0.0], []
loader.time = SimpleNamespace(perf_counter=lambda: now[0])
turns.Turns.can_afford = lambda *_: True
loader.Lever._feed = lambda *_: order.append("fork")
live.LiveGate.gives_way = lambda _: order.append("gives way")

def collate(rows):
    now[0] += float(sys.argv[1])

for _ in torch.utils.data.DataLoader(range(10**8), collate_fn=collate):
    now[0] += 1
    if order:
        sys.exit(print(order[0]))
"""
TWO_LOADERS = """
import sys, torch
lever = sys.modules["_gitm.loader.lever"]
sys.modules["_gitm.shared.resource_limits"]._cpus = lambda: 2
sys.modules["_gitm.gate.scheduler"].Turns.can_afford = lambda *_: True
feed = sys.modules["_gitm.loader.feed"]
lever.REPAYING_S, pool, pools = 20, feed.start_pool, []
feed.start_pool = lambda *args: pools.append(1) or pool(*args)
for size in (80, 80, 10**8):
    for _ in zip(range(10), torch.utils.data.DataLoader(range(size), batch_size=8)):
        pass
    print(len(pools))
"""


@pytest.mark.parametrize("device", DEVICES)
def test_loaders_meant_to_fool_it_see_the_same(user, spool, ordered, device):
    compare(user, spool, ordered("use.loader"), "loaders.py", device)
    assert (spool / f"{spool_names.ON}loader").exists()
    served = json.loads((user.folder / "served.json").read_text())
    assert {name for name, (count, *_) in served.items() if not count} == STANDS_BACK.keys(), served
    assert [name for name, reason in STANDS_BACK.items() if reason not in served[name][1]] == [], served
    assert served["seeded_noise"][0] >= 55  # of 60, in three epochs
    assert served["rare_line"][0] >= 72  # of 80: the line is learnt once
    for name in ("foreseen_draws", "foreseen_beside_the_programs", "chained_draws"):
        assert served[name][0] >= 30  # of 40, in two epochs
    assert served["nearly_even_draws"][0] >= 75  # of 100, mostly from one worker
    assert served["streams_moved_now_and_then"][0] >= 50  # of 80
    assert served["namesake_changed"][1] == ""
    for name in ("attribute_changed", "environment_changed", "large_tensor_edited", "list_shuffled"):
        assert served[name][0] > 10  # before the change and after it


@on_the_cpu
def test_the_program_finds_no_trace_in_its_batches_warnings_or_objects(user, spool, ordered):
    compare(user, spool, ordered("use.loader"), "loader_traces.py", "cpu")
    stands_back = {
        "noise_from_the_c_library": "C library's random numbers",
        "set_in_a_batch": "hold a set",
        "the_very_nan": "hold a NaN",
        "dtype_with_metadata": "not plain",
        "type_of_a_large_array": "tests the type",
        "type_of_a_large_array_under_another_name": "large container",
        "dates_as_keys": "large container",
    }
    check_served(user, stands_back, 6)


@pytest.mark.parametrize("device", DEVICES)
def test_workers_leave_no_trace_may_fail_and_die_with_the_job(user, spool, ordered, device):
    compare(user, spool, ordered("use.loader"), "loader_process.py", device, status=-signal.SIGKILL)
    served = dict(map(str.split, (user.folder / "served").read_text().splitlines()))
    assert served.pop("watchful") == "0"
    assert all(int(count) > 20 for count in served.values()), served
    workers = list(map(int, (user.folder / "workers").read_text().split()))
    assert workers
    wait_for(lambda: not any(map(resource_limits.is_running, workers)), "the workers to die", 10)


@on_the_cpu
def test_the_gate_switches_it_on_and_off_and_times_it(user, spool, ordered):
    assert user.run("python", "-c", GATED, env=ordered("try.loader")).stderr == ""
    evidence = json.loads(min(spool.glob(f"{spool_names.VERDICT}*")).read_text())
    assert evidence["identical"] and evidence["pairs"]


@on_the_cpu
@pytest.mark.parametrize(("fetch_s", "first"), [("0.2", "gives way"), ("0.3", "fork")])
def test_other_levers_go_first_where_fetching_is_a_small_part(user, ordered, fetch_s, first):
    assert user.run("python", "-c", WEIGHED, fetch_s, env=ordered("try.loader")).stdout.strip() == first


@pytest.mark.parametrize(("threads", "count", "sizes"), [(8, 3, {1}), (1, 3, {4}), (8, 4, {4})])
def test_each_team_has_a_cpu_of_its_own_beside_the_programs(monkeypatch, threads, count, sizes):
    monkeypatch.setattr(openmp.os, "sched_getaffinity", lambda pid: {2, 3, 6, 7})
    monkeypatch.setattr(openmp.torch, "get_num_threads", lambda: threads)
    homes = openmp.cpu_sets(count, taken=3)
    assert (len(homes), set(map(len, homes))) == (count, sizes)
    assert set().union(*homes) == ({2, 6, 7} if sizes == {1} else {2, 3, 6, 7})


@on_the_cpu
def test_a_second_loader_gets_workers_only_if_it_can_repay_them(user, ordered):
    assert user.run("python", "-c", TWO_LOADERS, env=ordered("use.loader")).stdout.split() == ["1", "1", "2"]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="on one CPU, no thread spins")
def test_a_workers_threads_sleep_where_the_programs_would_spin(user):
    assert user.run("python", "-c", SPINNING, env={"GOMP_SPINCOUNT": "infinite"}).stdout.split() == ["R", "S"]


@pytest.mark.parametrize(
    ("variables", "files", "expected"),
    [
        ({}, {}, (8, 8)),
        ({"SLURM_CPUS_PER_TASK": "8"}, {}, (7, 8)),
        ({"SLURM_CPUS_PER_TASK": "8", "LOCAL_WORLD_SIZE": "4"}, {}, (1, 8)),
        ({"SLURM_CPUS_PER_TASK": "4", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, {}, (3, 8)),
        ({}, {"job/cpu.max": "200000 100000"}, (1, 8)),
        ({}, {"job/memory.max": str(3 << 30), "job/memory.current": str(1 << 30)}, (8, 0)),
        ({}, {"job/memory.max": str(3 << 30), "job/memory.current": str(3 << 28)}, (8, 2)),
        ({"SLURM_MEM_PER_NODE": "10240"}, {}, (8, 2)),  # Slurm may add up resident sizes
        ({"SLURM_MEM_PER_CPU": "1024", "SLURM_CPUS_ON_NODE": "6"}, {}, (5, 0)),
        ({"SLURM_MEM_PER_NODE": "10240"}, {"job/memory.max": str(10 << 30)}, (8, 8)),
    ],
)
def test_workers_fit_the_allocation(monkeypatch, variables, files, expected):
    files = {f"/sys/fs/cgroup//{name}": text for name, text in files.items()}
    files |= {
        "/proc/self/cgroup": "0::/job/step\n",
        "/proc/self/status": f"RssAnon:\t{1 << 20} kB\nVmRSS:\t{3 << 19} kB\n",
    }
    files[f"/proc/{os.getpid()}/status"] = files["/proc/self/status"]
    monkeypatch.setattr(resource_limits, "read", lambda path: files.get(path, ""))
    monkeypatch.setattr(resource_limits.os, "sched_getaffinity", lambda pid: range(16))
    monkeypatch.setattr(resource_limits.os, "environ", variables)
    assert resource_limits.workers(0) == expected
