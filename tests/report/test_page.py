from dataclasses import replace
from html.parser import HTMLParser

import pytest

from gitmd.diagnosis.diagnose import analyse
from gitmd.diagnosis.result import Diagnosis
from gitmd.ledger.records import Trial
from gitmd.report import screen
from gitmd.report.page import render
from gitmd.trace.native import parse
from tests.diagnosis.programs import repeat
from tests.fixtures.build import recorded

MARKUP = '"><script src=x>\x1b[2J\udc80'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html.encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def trial(verdict, speedup=None, interval=None, reason="why"):
    known = {"uid": 1, "shape": "s", "search": "s", "run": "r", "stage": "confirm", "timings": {}, "evidence": {}}
    outcome = {"verdict": verdict, "reason": reason, "speedup": speedup, "interval": interval}
    return Trial(levers=("CHUNK",), settings={"CHUNK": "4"}, **known, **outcome)


@pytest.fixture(scope="module")
def found():
    return analyse([parse(recorded("lidar"))])


def test_the_page_has_every_section_and_fetches_nothing(found):
    page = Page(render(found, "lidar"))
    for words in ("Launch-bound", "A typical iteration", "Time by cause", "Roofline", "nchwToNhwcKernel", "warm-up"):
        assert words in page.text
    assert not page.attributes & {"src", "href"}
    assert not any(word in page.text for word in ("url(", "@import", "Levers tried"))


def test_every_trial_is_shown_even_without_the_trace(found):
    page = Page(render(found.steady, "job 7", [trial("kept", 1.5, (1.4, 1.6)), trial("oom")]))
    assert all(words in page.text for words in ("CHUNK=4", "1.50x (1.40 to 1.60)", "oom", "Time by cause"))
    assert "A typical iteration" not in page.text


def test_an_unknown_diagnosis_shows_no_figures():
    page = Page(render(Diagnosis.unknown("Not traced."), "job 7"))
    assert "Not traced." in page.text
    assert "Ceiling" not in page.text


def test_the_traces_text_is_only_text():
    trace = repeat(lambda p, i: p.launch("k", 900 if i == 20 else 100).sync()).trace()
    trace = replace(trace, names=(MARKUP,) * len(trace.names), devices=(MARKUP,), warnings=(MARKUP,))
    found = analyse([trace, trace])
    page = Page(render(found, MARKUP, [trial("failed", reason=MARKUP[:-1])]))
    assert "script" not in page.tags
    assert page.text.count('"><script src=x>') >= 7
    assert "\x1b" not in page.text + "".join(screen.analysis(found))


def test_the_page_stays_small_for_a_huge_iteration():
    trace = repeat(lambda p, i: p.launch(f"k{i}", 1 + i % 7), 5000).trace()
    assert len(render(analyse([trace]), "flat")) < 300_000
