"""The fleet report: one HTML page that needs no script and no network."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from gitmd.report.words import plain
from gitmd.review import text

WEEK_S = 7 * 86400
MAX_WEEKS = 156


def render(fleet: Mapping[str, Any], scope: str) -> str:
    known = {week["started"]: week for week in fleet["weeks"]}
    starts = range(min(known), max(known) + 1, WEEK_S)[-MAX_WEEKS:] if known else range(0)
    weeks = [known.get(start, {"started": start, "saved_gpu_hours": 0, "tuning_gpu_hours": 0}) for start in starts]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: plain(value) if type(value) is str else value,
    )
    return environment.get_template("fleet.html").render(
        fleet,
        weeks=weeks,
        scope=scope,
        text=text,
        now=time.time(),
        day=lambda seconds: time.strftime("%Y-%m-%d", time.gmtime(seconds)),
    )
