"""Each launcher's grammar, as far as it tells where the command starts. A wrong guess is safe: every word counts."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

ASSIGNMENT = re.compile(r"\w+=")
IMAGE_SUFFIXES = (".sif", ".simg", ".sqsh", ".sqfs", ".squashfs")
_NEVER_A_VALUE = re.compile(r"--?[A-Za-z].*|--|(.*/)?(python[\d.]*|bash|torchrun)|.*\.(py|sif|sqsh)")
_NEVER_A_COMMAND = re.compile(r"[\d.,:-]+|.*=.*", re.DOTALL)
_NAMES_A_PYTHON = ("python", "p", "name", "n")


@dataclass(frozen=True)
class Launcher:
    switches: str = ""  # options with no value; any other has one
    doubles: str = ""  # options with two
    verbs: str = ""  # one of these must come first
    operands: int = 0  # words between the options and the command, such as an image
    one_dash: bool = False  # -np is a name, and not -n with the value p
    is_container: bool = False
    is_python: bool = False  # it runs a script in its own interpreter

    def _values(self, word: str, following: str) -> int:
        name = word.lstrip("-").replace("_", "-")
        is_cluster = len(word) > 2 and word[1] != "-" and not self.one_dash
        if "=" in word or not name or name.isdigit() or is_cluster or name in self.switches.split():
            return 0
        if name in self.doubles.split():
            return 2
        return int(name in _NAMES_A_PYTHON or not _NEVER_A_VALUE.fullmatch(following))

    def command_at(self, argv: Sequence[str]) -> int | None:
        index, verbs, operands = 1, self.verbs.split(), self.operands
        while index < len(argv):
            word = argv[index]
            if word.startswith("-"):
                if self.is_container and self.operands and not operands and word != "--":
                    return None  # arguments for the image's own program
                index += self._values(word, "".join(argv[index + 1 : index + 2]))
            elif verbs:
                if word not in verbs:
                    return None
                verbs = []
            elif operands:
                operands -= 1
            elif not ASSIGNMENT.match(word):
                return index
            index += 1
        return None

    def may_have_skipped_command(self, options: Sequence[str]) -> bool:
        """Whether a word taken for an option's value could be an operand or the command, after an unknown switch."""
        return any(
            self.operands or not _NEVER_A_COMMAND.fullmatch(following)
            for word, following in itertools.pairwise(options)
            if word.startswith("-") and self._values(word, following)
        )

    def runs_module(self, options: Sequence[str]) -> bool:
        return "module" in self.switches.split() and not {"-m", "--module"}.isdisjoint(options)


_TORCH = Launcher("standalone m module no-python run-path virtual-local-rank use-env", is_python=True)
_ACCELERATE = (
    "q quiet cpu multi-gpu tpu enable-cpu-affinity use-deepspeed use-fsdp use-parallelism-config use-megatron-lm "
    "dynamo-use-fullgraph dynamo-use-dynamic dynamo-use-regional-compilation same-network m module no-python debug"
)
_MPI = Launcher(
    "allow-run-as-root oversubscribe nooversubscribe pernode bynode byslot bycore bind-to-core bind-to-socket nolocal "
    "report-bindings display-map display-allocation tag-output timestamp-output merge-stderr-to-stdout noprefix "
    "use-hwthread-cpus q quiet v verbose l prepend-rank genvall envall",
    doubles="mca gmca genv env",
    one_dash=True,
)
_APPTAINER = Launcher(
    "nv nvccli rocm e cleanenv c contain C containall compat f fakeroot w writable writable-tmpfs no-home no-eval "
    "no-init no-umask u userns p pid i ipc n net q quiet s silent d debug v verbose",
    verbs="exec run",
    operands=1,
    is_container=True,
)
_DOCKER = Launcher(
    "rm i interactive t tty d detach init privileged read-only P publish-all gpu mpi nccl",
    verbs="run exec",
    operands=1,
    is_container=True,
)
_CONDA = Launcher("no-capture-output live-stream v verbose d detach clean-env", verbs="run")

LAUNCHERS = {
    **dict.fromkeys(("torchrun", "torch.distributed.run", "torch.distributed.launch"), _TORCH),
    **dict.fromkeys(("mpirun", "mpiexec", "mpiexec.hydra", "orterun"), _MPI),
    **dict.fromkeys(("apptainer", "singularity"), _APPTAINER),
    **dict.fromkeys(("docker", "podman", "podman-hpc"), _DOCKER),
    **dict.fromkeys(("conda", "mamba", "micromamba"), _CONDA),
    "accelerate": Launcher(_ACCELERATE, verbs="launch", is_python=True),
    "accelerate.commands.launch": Launcher(_ACCELERATE, is_python=True),
    "deepspeed": Launcher(
        "module no-python no-local-rank no-ssh no-ssh-check force-multi save-pid elastic-training bind-cores-to-rank",
        is_python=True,
    ),
    "horovodrun": Launcher("gloo mpi verbose autotune", one_dash=True),
    "enroot": Launcher("r root w rw", verbs="start", operands=1, is_container=True),
    "ch-run": Launcher(
        "home j join no-passwd t private-tmp set-env unsafe v verbose w write", operands=1, is_container=True
    ),
    "shifter": Launcher("v verbose E clearenv", is_container=True),
    "uv": Launcher(
        "m module s script all-extras all-groups all-packages no-dev exact isolated active no-sync locked frozen "
        "no-project U upgrade n no-cache q quiet v verbose offline no-progress no-config",
        verbs="run",
    ),
    "poetry": Launcher("q quiet v verbose", verbs="run"),
    "pixi": Launcher("frozen locked q quiet v verbose", verbs="run"),
    "env": Launcher("i ignore-environment v debug"),
    "exec": Launcher("c l"),
    "time": Launcher("p portability v verbose a append q quiet"),
    "timeout": Launcher("preserve-status foreground v verbose", operands=1),
    "taskset": Launcher("a all-tasks c cpu-list", operands=1),
    "numactl": Launcher("a all b balancing l localalloc"),
    **dict.fromkeys(("nice", "nohup", "stdbuf"), Launcher()),
}


def find(word: str) -> Launcher | None:
    return LAUNCHERS["env"] if ASSIGNMENT.match(word) else LAUNCHERS.get(os.path.basename(word))
