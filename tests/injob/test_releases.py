"""The tests of the code inside jobs, on other releases of PyTorch. Each is a download of about 3 GB, which is kept if
GITM_TORCH_DIR names a folder."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from demo.cluster import BIN
from tests.support import ROOT

RELEASES = {"2.6": "torch==2.6.*", "2.8": "torch==2.8.*", "newest": "torch"}
ON_THE_CPU = "\nis_built = lambda: False\n"  # PyPI has only builds for CUDA, which start levers with CUDA


def install(folder, requirement):
    """That PyTorch, in front of this environment's other packages."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", requirement, "torchvision"], check=True)
    [packages] = folder.glob("lib/*/site-packages")
    with (packages / "torch/backends/cuda/__init__.py").open("a") as file:
        file.write(ON_THE_CPU)
    (packages / "gitm.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    for command in ("gitmd", "gitm-cli", "gitm"):
        (folder / "bin" / command).symlink_to(BIN / command)


@pytest.mark.heavy
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("release", RELEASES)
def test_the_in_job_tests_pass(release, tmp_path):
    folder = Path(os.environ.get("GITM_TORCH_DIR", tmp_path)) / release
    if not (folder / "bin/gitm").exists():
        install(folder, RELEASES[release])
    command = [folder / "bin/python", "-m", "pytest", "-q", "-n", "2", "tests/injob", "tests/differential"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"GOMP_SPINCOUNT": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:]
