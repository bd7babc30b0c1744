"""`python tests/under.py PROGRAM [ARG...]`: runs a program with every exact in-job lever on and no gate.

It uses the GPU if there is one, and else a stand-in for it. The program's output and exit status pass through. At the
end, stderr gets one line for each region that was replayed: `replayed QUALIFIED.NAME COUNT`.
With UNDER_VERBOSE=1 it also says why each other region was refused.
"""

import atexit
import json
import os
import runpy
import shutil
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def start():
    """Loads the runtime as the bootstrap does. Returns the spool, and the module that counts replays."""
    package = sys.modules["_gitm"] = type(sys)("_gitm")
    package.__path__ = [str(ROOT / "gitmd/injob")]
    spool = Path(tempfile.mkdtemp(prefix="gitm-under-"))
    for lever in import_module("_gitm.shared.registry").LIVE_LEVERS.values():
        if lever.numerics != "tolerant":
            (spool / f"use.{lever.name}").write_text('{"speedup": 2, "keeps_activations": true}')
    (spool / import_module("_gitm.shared.release_key").of(find_spec("torch").origin)).write_text("{}")
    os.environ.update(GITM_SPOOL=str(spool), GITM_RUN_LIVE="on")
    import_module("_gitm.startup.after_torch_import").start()
    del os.environ["GITM_SPOOL"], os.environ["GITM_RUN_LIVE"]
    return spool, runpy.run_path(str(ROOT / "tests/injob/stand_in.py"), run_name="_gitm.stand_in")["install"]()


def report(spool, counts, pid):
    if os.getpid() != pid:
        return
    lines = [f"replayed {name} {count}" for name, count in counts.regions.items()]
    lines += [f"backward graphs {counts.backward_graphs}"] * bool(counts.backward_graphs)
    lines += [f"used {path.name.removeprefix('on.')}" for path in sorted(spool.glob("on.*"))]
    for path in sorted(spool.glob("verdict.*")):
        verdict = json.loads(path.read_text())
        lines.append(f"ended {verdict['candidate']['levers'][0]}: {': '.join(verdict['refusal'])}")
    if os.environ.get("UNDER_VERBOSE"):
        lines += [f"refused {reason}" for reasons in counts.reasons.values() for reason in reasons]
    print(*lines, sep="\n", end="\n" * bool(lines), file=sys.stderr)
    shutil.rmtree(spool)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    atexit.register(report, *start(), os.getpid())
    runpy.run_path(sys.argv[0], run_name="__main__")
