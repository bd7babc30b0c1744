"""The mirror of a library's own cache folder, with a stand-in for Triton that caches as Triton does."""

import fcntl
import os
import shutil
import signal
import time

import pytest

from gitmd.injob.caches.mirror import Mirror
from gitmd.injob.caches.store import Grant, Store

TRITON = """import os
def kernel():
    folder = os.environ.get("TRITON_CACHE_DIR", os.path.expanduser("~/.triton/cache")) + "/KEY"
    if os.path.exists(f"{folder}/__grp__kernel.json") and os.path.exists(f"{folder}/kernel.cubin"):
        assert open(f"{folder}/__grp__kernel.json").read() == f"{folder}/kernel.cubin"
        return "found " + open(f"{folder}/kernel.cubin").read()
    os.makedirs(folder, exist_ok=True)
    open(f"{folder}/kernel.cubin", "w").write("machine code")
    open(f"{folder}/__grp__kernel.json", "w").write(f"{folder}/kernel.cubin")
    return "compiled"
"""
MAIN = "import os, time, triton.runtime.cache as cache\ntime.sleep(0.02)\n{}\nprint(cache.kernel())\n"
COLD, WARM = "compiled\n", "found machine code\n"
DRIVER = """import ctypes, os
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
{}
print(os.environ.get("CUDA_CACHE_PATH"), getenv(b"CUDA_CACHE_PATH"))
"""


@pytest.fixture(autouse=True)
def _triton(job):
    job.write("triton/__init__.py", "")  # or an installed Triton would be preferred
    job.write("triton/runtime/cache.py", TRITON)
    job.write("main.py", MAIN.format(""))


def test_files_come_back_into_a_home_that_was_wiped_or_has_moved(job):
    assert (job.run(), job.run(), job.run(plain=True)) == (COLD, WARM, COLD)
    job.home = job.folder / "tmp/another"
    assert job.run() == WARM


def test_an_edit_or_a_librarys_variable_starts_a_new_cache(job):
    assert (job.run(), job.run(OMP_NUM_THREADS="3"), job.run()) == (COLD, COLD, WARM)
    job.write("main.py", MAIN.format("pass"))
    assert job.run() == COLD


def test_a_damaged_or_deleted_cache_is_only_cold(job):
    job.run()
    job.damage("triton")
    assert (job.run(), job.run()) == (COLD, WARM)
    job.write("main.py", MAIN.format("import shutil; shutil.rmtree('own')"))
    assert job.run() == COLD and not job.own.exists()


def test_a_folder_that_the_program_chooses_even_as_a_default_is_used_and_not_copied(job):
    job.write("main.py", MAIN.format("os.environ.setdefault('TRITON_CACHE_DIR', 'theirs')"))
    assert job.run() == COLD and (job.folder / "theirs/KEY/kernel.cubin").exists() and not job.entries("triton")


def test_a_job_that_is_killed_has_saved_on_its_way(job):
    wait = "while len(glob.glob('own/triton-*/files/KEY/*')) < 2: time.sleep(0.01)"
    hurry = "sleep = time.sleep\ntime.sleep = lambda seconds: sleep(min(seconds, 0.05))\n"
    ending = f"if 'DIE' in os.environ:\n    {wait}\n    os.kill(os.getpid(), 9)\n"
    job.write("main.py", f"import glob, time\n{hurry}{MAIN.format('')}{ending}")
    job.run(status=-signal.SIGKILL, DIE="1")
    assert job.run() == WARM


def test_a_lasting_home_is_left_alone(job):
    home = f"/proc/self/root{job.folder}"  # the same folder, by a name outside /tmp
    assert (job.run(HOME=home), job.run(HOME=home)) == (COLD, WARM)
    assert job.run("-c", DRIVER.format(""), HOME=home) == "None None\n" and not job.entries("triton")


def test_only_the_driver_sees_its_folder_and_the_users_own_wins(job):
    assert job.run("-c", DRIVER.format("")).startswith(f"None b'{job.own}/driver-")
    assert job.run("-c", DRIVER.format(""), CUDA_CACHE_PATH="theirs") == "theirs b'theirs'\n"
    theirs = DRIVER.format("os.environ.setdefault('CUDA_CACHE_PATH', 'theirs')")
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {theirs!r}])"
    assert job.run("-c", theirs) == job.run("-c", child) == "theirs b'theirs'\n"


def test_files_that_are_old_unfinished_or_open_to_others_are_not_saved(job):
    for name in ("old.so", "new.so", "building.main.so", "open.so", "dynamo/sizes.pkl", "locks/building.lock"):
        job.write(f"root/{name}", "x")
    root = job.folder / "root"
    os.utime(root / "old.so", (0, 0))
    (root / "open.so").chmod(0o666)
    (root / "link.so").symlink_to("new.so")
    store = Store(Grant(f"inductor salt work 999999 0 {job.own}", str(job.folder)), "inductor", None)
    mirror = Mirror(store, str(root), time.time() - 60)
    with open(root / "locks/building.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        mirror.save()
    assert store.names() == ["files/new.so"]
    mirror.save()
    shutil.rmtree(root)
    job.write("root/new.so", "another job's")
    assert mirror.restore() == (1, 2)
    assert {path.name: path.read_text() for path in root.iterdir()} == {
        "new.so": "another job's",
        "building.main.so": "x",
    }
