"""What a generated program is made of, how Hypothesis draws that, and what simpler programs lie next to it."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from dataclasses import replace

import hypothesis
from hypothesis import strategies as st

from tests.differential.feature import FEATURES, Feature

FIRST_LATE_STEP = 9
SIMPLEST_EXAMPLES = 150
ONSETS = [
    "step == {0}",
    "step >= {0}",
    "{0} <= step < {0} + 2",
    "step >= {0} and step % 2 == 1",
    "step % 3 == 0",
    "step >= 0",
]
LAYERS = [
    "nn.Tanh()",
    "nn.Linear(WIDTH, WIDTH)",
    "nn.Linear(WIDTH, WIDTH, bias=False)",
    "nn.LayerNorm(WIDTH)",
    "nn.GELU()",
    "nn.LeakyReLU(0.2)",
    "nn.SiLU()",
]
OPERATORS = [
    "h = h.tanh()",
    "h = h + x",
    "h = h * torch.sigmoid(h)",
    "h = self.middle(h)",
    "h = h - h.mean(-1, keepdim=True)",
    "h = h.softmax(-1) * 4",
    "h = torch.cat(h.chunk(2, -1)[::-1], -1)",
    "h = torch.where(h > 0, h, x)",
    "h = h.reshape(-1, 4, 4).transpose(1, 2).flatten(1)",
    "h = (h @ h.T).softmax(-1) @ h + h",
    "h = (h * 2).relu_() - 0.5",
    "h = F.normalize(h, dim=-1) * 3",
    "h = h + torch.arange(WIDTH, device=h.device) / WIDTH",
]
# The first of each list is the simplest.
OPTIONS = {
    "region": ["forward", "method", "calls_forward", "function", "global", "closure", "decorated", "callable"],
    "container": ["tuple", "list", "dict", "namedtuple", "dataclass"],
    "passing": ["position", "keyword"],
    "loop": ["module", "function"],
    "source": ["batch()", "stem(batch())", "batch().requires_grad_()"],
    "ending": ["", ".sigmoid()", ".tanh()", ".log_softmax(-1)"],
    "loss": [
        "(y.float() - 0.5).square().mean()",
        "y.sum() / 64",
        "y.T[1].float().square().mean()",
        "F.cross_entropy(y.float(), torch.arange(len(y), device=DEVICE) % WIDTH)",
    ],
    "optimizer": [
        "SGD(weights, 0.02, foreach=True)",
        "SGD(weights, 0.02, momentum=0.9, nesterov=True, weight_decay=0.01, foreach=True)",
        "SGD(weights, 0.02, momentum=0.9)",
        "Adam(weights, 0.01, foreach=True)",
        "Adam(weights, 0.01, amsgrad=True, weight_decay=0.01, foreach=True)",
        "Adam(weights, 0.01, fused=True)",
        "AdamW(weights, 0.01, foreach=True)",
        "AdamW([{'params': weights[:3], 'weight_decay': 0}, {'params': weights[3:]}], 0.01, foreach=True)",
        "RMSprop(weights, 0.002, momentum=0.5, centered=True, foreach=True)",
        "Adagrad(weights, 0.01, foreach=True)",
        "Adadelta(weights, foreach=True)",
        "Adamax(weights, foreach=True)",
        "NAdam(weights, foreach=True)",
        "RAdam(weights, foreach=True)",
    ],
    "clearing": [
        "optimizer.zero_grad()",
        "optimizer.zero_grad(set_to_none=False)",
        "model.zero_grad(), stem.zero_grad()",
    ],
    "inference": ["torch.no_grad()", "torch.inference_mode()"],
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    seed: int
    mode: str
    steps: int
    options: dict[str, str]
    layers: tuple[str, ...]
    operators: tuple[str, ...]
    features: tuple[tuple[Feature, int], ...]  # each with the number of operators that come before its body

    @property
    def feature_names(self):
        return sorted(feature.name for feature, _ in self.features)

    def simpler(self):
        """Yields recipes that lack one thing each."""
        for field in ("features", "operators", "layers"):
            items = getattr(self, field)
            for index in range(len(items)):
                yield replace(self, **{field: items[:index] + items[index + 1 :]})
            if field == "features":
                for name, (simplest, *_) in OPTIONS.items():
                    if self.options[name] != simplest:
                        yield replace(self, options=self.options | {name: simplest})


@functools.cache
def indices(count):
    return st.sampled_from(range(count))


@st.composite
def recipes(draw, required=None):
    def choose(alternatives):
        return alternatives[draw(indices(len(alternatives)))]

    def several(alternatives, counts):
        return tuple(choose(alternatives) for _ in range(choose(counts)))

    mode, features = (required and required.mode) or choose(["train", "train", "train", "infer"]), []
    operators = several(OPERATORS, range(4, 8))
    unused = [feature for feature in FEATURES if feature.mode in ("", mode)]
    for _ in range(choose([1, 2, 2, 3, 3, 4])):
        feature = required if required and not features else choose(unused)
        unused = [each for each in unused if each is not feature and not each.clashes_with(feature)]
        step, onset = choose(range(FIRST_LATE_STEP, 13)), choose(ONSETS)
        once = f"step == {0 if onset == ONSETS[-1] else step}"
        features.append((feature.settled(choose, onset.format(step), once), choose(range(len(operators) + 1))))
    options = {name: choose(alternatives) for name, alternatives in OPTIONS.items()}
    return Recipe(0, mode, choose(range(14, 19)), options, several(LAYERS, range(5, 10)), operators, tuple(features))


def draw_recipes(count, seed, feature_name=None):
    """The same arguments give the same recipes.

    Hypothesis starts with the simplest examples, follows each later one with near copies, and favors the start of a
    list. So that the programs cover the features evenly, its first examples are left out, and so is one that shares a
    feature with the last program or has a feature that is used far more than the others.
    """
    drawn, required = [], next((each for each in FEATURES if each.name == feature_name), None)
    uses, examples = collections.Counter(), itertools.count()

    def is_varied(names):
        most_uses = 1 + 1.5 * uses.total() / len(FEATURES)
        is_like_the_last = drawn and names & set(drawn[-1].feature_names)
        return not is_like_the_last and all(uses[name] <= most_uses for name in names)

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=100 * count + SIMPLEST_EXAMPLES,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(recipes(required))
    def collect(recipe):
        names = set(recipe.feature_names) - {feature_name}
        if next(examples) >= SIMPLEST_EXAMPLES and is_varied(names):
            uses.update(names)
            drawn.append(replace(recipe, seed=(seed * 1_000_000 + len(drawn)) % 2**32))
        if len(drawn) == count:
            raise _Enough

    with contextlib.suppress(_Enough):
        collect()
    return drawn


class _Enough(BaseException):
    """Ends Hypothesis's search; it would treat an `Exception` as a failure to reproduce."""
