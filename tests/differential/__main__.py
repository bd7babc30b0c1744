"""python -m tests.differential: runs generated programs plain and under the levers, and compares all they observe."""

import argparse
import itertools
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from tests.differential import campaign, source
from tests.differential.feature import FEATURES
from tests.differential.pair import UNDER
from tests.differential.recipe import draw_recipes
from tests.differential.shrink import shrink

SHRINK_ONE_S = 15


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__.partition(": ")[2])
    add = parser.add_argument
    add("--programs", type=int, default=200)
    add("--seed", type=int, default=0)
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--jobs", type=int, default=1, help="pairs of processes that run at once")
    add("--feature", choices=[each.name for each in FEATURES], metavar="NAME", help="give every program this feature")
    add("--by-feature", action="store_true", help="print the totals for each feature too")
    add("--plain-twice", action="store_true", help="compare with a second plain run, to check the programs themselves")
    add("--shrink-seconds", type=float, default=120, help="for all findings; the rest are written as they are")
    add("--out", type=Path, help="the folder for the findings' scripts (default: a new temporary one)")
    arguments = parser.parse_args()
    if min(arguments.programs, arguments.jobs) < 1:
        parser.error("--programs and --jobs must be at least 1")
    return arguments


def print_table(rows):
    width = max(map(len, rows))
    print(" " * width, *(f"{column:>9}" for column in rows["all"]))
    for name, counts in rows.items():
        print(name.ljust(width), *(f"{count:9}" for count in counts.values()), flush=True)


def write_findings(findings, arguments, runner):
    """Findings that lack the features of one already shrunk go first, since they are likelier to have another cause."""
    folder = arguments.out or Path(tempfile.mkdtemp(prefix="gitm-findings-"))
    folder.mkdir(parents=True, exist_ok=True)
    deadline, causes = time.monotonic() + arguments.shrink_seconds, []
    while findings:
        findings.sort(key=lambda each: any(cause <= set(each[0].feature_names) for cause in causes))
        recipe, outcome = findings.pop(0)
        finding, note = outcome.finding, "not rerun"
        if (left_s := deadline - time.monotonic()) > 0:
            recipe, finding, note = shrink(recipe, outcome, arguments.device, runner, min(left_s, SHRINK_ONE_S))
            causes.append(set(recipe.feature_names))
        summary = f"{', '.join(recipe.feature_names) or 'no feature'} ({note})\n{finding}"
        path = folder / f"finding_{recipe.seed}.py"
        path.write_text(textwrap.indent(summary, "# ") + "\n" + source.standalone(recipe, arguments.device))
        print(f"{path}: {summary if left_s > 0 else ': '.join(summary.splitlines()[:2])}", flush=True)


def main():
    arguments, started, finished = parse_arguments(), time.monotonic(), itertools.count(1)
    runner = () if arguments.plain_twice else (UNDER,)

    def show_progress(recipe, outcome):
        if outcome.finding:
            print(f"program {recipe.seed}: {outcome.finding.splitlines()[0]}", file=sys.stderr)
        if (count := next(finished)) % 500 == 0:
            print(f"{count} programs after {time.monotonic() - started:.0f} s", file=sys.stderr)

    recipes = draw_recipes(arguments.programs, arguments.seed, arguments.feature)
    outcomes = campaign.run_all(recipes, arguments.device, arguments.jobs, runner, show_progress)
    rows = campaign.tally_by_feature(recipes, outcomes) if arguments.by_feature else {}
    print_table(rows | {"all": campaign.tally(outcomes)})
    print(f"seed {arguments.seed}, {arguments.device}, {time.monotonic() - started:.0f} s", flush=True)
    if findings := [(recipe, outcome) for recipe, outcome in zip(recipes, outcomes, strict=True) if outcome.finding]:
        write_findings(findings, arguments, runner)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
