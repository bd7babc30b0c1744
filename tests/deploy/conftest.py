import os
import shutil
import subprocess

import pytest

from tests.support import ROOT


@pytest.fixture(scope="session")
def need():
    def need(**programs):
        assert os.getuid() == 0, "these tests make and start root file systems, which needs root"
        missing = [package for name, package in programs.items() if not shutil.which(name.replace("_", "-"))]
        assert not missing, f"please install {', '.join(missing)}"

    return need


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, with nothing built."""
    folder = tmp_path_factory.mktemp("source")
    listed = subprocess.check_output(["git", "ls-files", "-coz", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    yield folder
    shutil.rmtree(folder)
