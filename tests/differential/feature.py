"""A feature is a few lines of source for some places in a generated program. `features/*.toml` lists them.

In those lines:

    <<a | b>>   is one of the alternatives
    $late       is a condition on `step`: true at one late step, from a late step on, now and then, or always
    $once       is true at one step only
    $call(v)    calls the region with `v` in place of `x`, and gives its main output

The region sees `self`, its input `x` and the running value `h`, both of shape (rows, WIDTH). The loop sees `model`,
`weights`, `optimizer`, `step`, `x`, the region's result `out`, its main output `y`, `loss`, and the lists in `log`.
"""

import dataclasses
import re
import tomllib
from pathlib import Path

ALTERNATIVES = re.compile(r"<<(.*?)>>", re.S)


@dataclasses.dataclass(frozen=True)
class Feature:
    name: str
    mode: str = ""  # "train" or "infer", if it suits only one
    without: str = ""  # a feature with which a plain run would not agree with itself
    top: str = ""  # at module level
    init: str = ""  # in the model's constructor
    parameters: str = ""  # more parameters of the region; the loop passes its variables of the same names
    inside: str = ""  # a context manager around the region's body
    body: str = ""  # among the region's operators
    tail: str = ""  # in the region, once `y` is known
    outputs: str = ""  # more of the region's variables to return; the loop gets them under the same names
    setup: str = ""  # before the loop
    input: str = ""  # replaces `x`
    before: str = ""  # before the call
    around: str = ""  # a context manager around the call
    after: str = ""  # after the call
    loss: str = ""  # changes `loss`
    between: str = ""  # before the backward pass
    backward: str = ""  # replaces the backward pass
    gradients: str = ""  # before the optimizer's step
    end: str = ""  # at the end of a step
    watch: str = ""  # variables to observe after each step

    def clashes_with(self, other):
        return self.without == other.name or other.without == self.name

    def rewritten(self, rewrite):
        return Feature(**{place: text and rewrite(text) for place, text in vars(self).items()})

    def settled(self, choose, late, once):
        """With one of each set of alternatives, and the conditions filled in."""
        chosen = self.rewritten(lambda text: ALTERNATIVES.sub(lambda found: choose(found[1].split(" | ")), text))
        return chosen.rewritten(lambda text: text.replace("$late", f"({late})").replace("$once", f"({once})").strip())


FEATURES = [
    Feature(name, **places)
    for path in sorted(Path(__file__).with_name("features").glob("*.toml"))
    for name, places in tomllib.loads(path.read_text()).items()
]
