"""A stand-in H100, for processes that are started with its `env`."""

import subprocess
from pathlib import Path

MODEL = "NVIDIA H100 80GB HBM3"


class Card:
    def __init__(self, folder):
        self.folder, self.env = folder, {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "0"}
        folder.mkdir()
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", f'-DFOLDER="{folder}"', source, "-o", folder / "card.so"], check=True)
        for name in ("libnvidia-ml.so.1", "libcuda.so.1", "libcublas.so.13", "libcublasLt.so.13"):
            (folder / name).symlink_to("card.so")

    def set(self, name, value):
        (self.folder / name).write_text(str(value))

    def probes(self):
        """The process ids of all that have started CUDA."""
        return (self.folder / "probes").read_text().split() if (self.folder / "probes").exists() else []
