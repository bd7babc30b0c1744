"""Builds the libraries, the launcher and the command into the wheel. Needs a C compiler and make."""

import subprocess
import sys
import sysconfig
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeBuild(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        subprocess.run(["make", "build/command/gitm"], cwd=self.root, check=True)
        build_data["shared_scripts"] = {"build/command/gitm": "gitm"}
        if version == "editable":
            return  # the Makefile builds the others in place
        subprocess.run(["make", "native", f"PYTHON={sys.executable}", "SETUP="], cwd=self.root, check=True)
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
