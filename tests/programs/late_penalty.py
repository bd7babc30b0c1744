"""`late_penalty.py DEVICE`: programs that first take second derivatives at a late step, by way of other modules.

Each is written out with its modules and run in turn, so that this script itself spells none of their names. It prints a
hash of each one's gradients, and which of them had their backward pass replayed.
"""

import gc
import json
import runpy
import sys
import tempfile
from pathlib import Path

MODULE = """
import torch

def slope_penalty(output, x):
    [slope] = torch.autograd.grad(output.sum(), x, create_graph=True)
    return slope.square().sum()

def scaled_backward(loss, create_graph=False, updates=True):
    (loss * 2).backward(create_graph=create_graph)
"""
CALLER = f"""{MODULE}
def regularized(output, x):
    return slope_penalty(output, x) / 2
"""
CLASS = """
import torch

class Criterion:
    def compute(self, output, x):
        return torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().sum()

def make(name):
    return globals()[name.title()]()
"""
FLAG = """
import torch

def slope_penalty(output, x, training):
    return torch.autograd.grad(output.sum(), x, create_graph=training)[0].square().sum()
"""
DEFAULT = FLAG.replace("x, training", "x, create_graph=True").replace("=training", "=create_graph")
PARTIAL = f"{MODULE}\nimport functools\nsteep = functools.partial(slope_penalty)"
INNER_IMPORT = """
def steep(output, x):
    from {0} import slope_penalty
    return slope_penalty(output, x)
"""
NAMESAKE = """
def slope_penalty(output, x):
    return output.abs().sum()

def mild(output, x):
    return slope_penalty(output, x) / 2
"""
ALIAS = """
from {0} import slope_penalty as penalty

def steep(output, x):
    return penalty(output, x)
"""
BY_ATTRIBUTE = """
import {0} as other

def steep(output, x):
    return other.slope_penalty(output, x)
"""
SCRIPT = """
import importlib
import torch
from torch import nn

class Model(nn.Linear):
    def forward(self, x):
        for _ in range(3):
            x = (x @ self.weight + self.bias).tanh() + x
        return x

{first}
torch.manual_seed(0)
model, gradients = Model(32, 32).to(DEVICE), []
for step in range(14):
    if step == 11:
        {before}
    x = torch.randn(16, 32, device=DEVICE, requires_grad=True)
    output = model(x).tanh()
    loss = output.sin().sum() + output.square().sum() + model.weight.square().sum()
    model.zero_grad()
    if step >= 11:
        {between}
    loss.backward()
    gradients += [value for each in model.parameters() for value in each.grad.flatten().tolist()]
"""
# By name, which says where the module lies: its text, and the script's first line, and late lines before and between
# the two passes.
CASES = {
    "own_unused": (MODULE, "import {0}", "pass", "{0}.scaled_backward(x.sum())"),
    "installed_unused": (CALLER + CLASS, "import {0}", "pass", "{0}.scaled_backward(x.sum())"),
    "own": (MODULE, "import {0}", "pass", "loss += {0}.slope_penalty(output, x)"),
    "installed": (MODULE, "import {0}", "pass", "loss += {0}.slope_penalty(output, x)"),
    "installed_caller": (CALLER, "import {0}", "pass", "loss += {0}.regularized(output, x)"),
    "installed_instance": (CLASS, "import {0}; it = {0}.make('criterion')", "pass", "loss += it.compute(output, x)"),
    "own_imported_late": (CALLER, "", "pass", "import {0}; loss += {0}.regularized(output, x)"),
    "installed_imported_late": (MODULE, "", "pass", "from {0} import slope_penalty as f; loss += f(output, x)"),
    "installed_namesake": (MODULE, "import {0}, {0}_user", "pass", "loss += {0}_user.mild(output, x)"),
    "installed_alias": (MODULE, "import {0}_user", "pass", "loss += {0}_user.steep(output, x)"),
    "installed_attribute": (MODULE, "import {0}_user", "pass", "loss += {0}_user.steep(output, x)"),
    "installed_inner": (MODULE, "import {0}_user; __import__('{0}')", "pass", "loss += {0}_user.steep(output, x)"),
    "installed_partial": (PARTIAL, "import {0}", "pass", "loss += {0}.steep(output, x)"),
    "own_flag": (FLAG, "import {0}", "pass", "loss += {0}.slope_penalty(output, x, model.training)"),
    "own_default": (DEFAULT, "import {0}", "pass", "loss += {0}.slope_penalty(output, x)"),
    "own_alias": (MODULE, "import {0}_user", "pass", "loss += {0}_user.steep(output, x)"),
    "imported_by_a_computed_name": (
        CALLER,
        "",
        "it = importlib.import_module('{0}')",
        "loss += it.regularized(output, x)",
    ),
}
USERS = {
    "namesake": NAMESAKE,
    "alias": ALIAS,
    "attribute": BY_ATTRIBUTE,
    "inner": INNER_IMPORT,
}  # the text of a second module


def run(name, folder):
    module, *lines = CASES[name]
    (home := folder / ("site-packages" if name.startswith("installed") else "own")).mkdir(parents=True)
    (home / f"{name}_module.py").write_text(module)
    (home / f"{name}_module_user.py").write_text(USERS.get(name.split("_")[-1], "").format(f"{name}_module"))
    first, before, between = (each.format(f"{name}_module") for each in lines)
    (script := folder / "script.py").write_text(SCRIPT.format(first=first, before=before, between=between))
    sys.path.append(str(home))
    gradients = runpy.run_path(str(script), {"DEVICE": sys.argv[1]}, name)["gradients"]
    for each in (f"{name}_module", f"{name}_module_user"):
        sys.modules[each] = type(sys)("gone")  # so that it does not count against the next program
    gc.collect()
    return hash(tuple(gradients))


def main():
    counts, hashes, replayed = sys.modules.get("gitm_counts"), {}, []
    for name in CASES:
        before = counts and counts.next_program() and counts.backward_graphs
        with tempfile.TemporaryDirectory() as folder:
            hashes[name] = run(name, Path(folder))
        replayed += [name] if counts and counts.backward_graphs > before else []
    print(json.dumps({"gradients": hashes, "replayed": replayed}))


main()
