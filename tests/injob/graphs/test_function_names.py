"""A later run finds the functions that an earlier one replayed, by their names."""

import functools

import pytest

from gitmd.injob.shared import function_names, spool_link
from tests.injob.runtime import on_the_cpu
from tests.ledger.nodes import TWICE_AS_FAST, Member
from tests.support import ROOT

HERE = __name__


def decorated(function):
    @functools.wraps(function)
    def wrapper():
        return function()

    return wrapper


class Watchful(type):
    def __getattribute__(cls, name):
        if name in ("plain", "__dict__") and asked is not None:
            asked.append(name)
        return super().__getattribute__(name)


asked = None


class Model(metaclass=Watchful):
    def plain(self): ...

    @staticmethod
    @decorated
    def wrapped(): ...


def test_methods_and_wrapped_functions_are_found_without_running_the_programs_code(monkeypatch):
    functions = [Model.plain, Model.wrapped.__wrapped__]
    monkeypatch.setitem(globals(), "asked", [])
    names = function_names.of_all(functions)
    assert names == [f"{HERE}:Model.plain", f"{HERE}:Model.wrapped"]
    assert not asked
    assert [function_names.find(name) for name in names] == [[Model.plain], [Model.wrapped, Model.wrapped.__wrapped__]]


def test_one_name_that_is_too_long_leaves_no_names():
    def nested(): ...

    assert len(function_names.of_all([Model.plain, nested])) == 2
    nested.__qualname__ *= function_names.MAX_LENGTH
    assert function_names.of_all([Model.plain, nested]) == []


def test_a_name_that_leads_to_no_function_finds_nothing():
    for name in ("", "nowhere:f", f"{HERE}:Model", f"{HERE}:HERE.upper", f"{HERE}:Model.gone.deeper"):
        assert function_names.find(name) == []


def test_gitmd_passes_the_names_from_a_screen_and_from_a_proof_to_the_next_run(tmp_path):
    member, orders = Member(tmp_path / "node"), []
    for stage, pairs in (("screen", TWICE_AS_FAST[:2]), ("confirm", TWICE_AS_FAST), (None, None)):
        run = member.start(mode="on", policy="version: 1\nlevers: {allow: [graphs]}")[1]
        orders.append((link := spool_link.Link(run.spool)).order("graphs"))
        if stage:
            link.report("graphs", stage=stage, pairs=pairs, baseline_s=[1, 1], identical=True, functions=[f"m:{stage}"])
        member.finish(run)
    member.node.stop()
    assert [(each.proved, list(each.functions)) for each in orders] == [
        (False, []),
        (False, ["m:screen"]),
        (True, ["m:confirm"]),
    ]


@on_the_cpu
def test_a_named_function_is_replayed_with_no_survey_and_is_named_again(user, ordered):
    program = f"""
import runpy, sys, time, torch
stand_in = runpy.run_path("{ROOT}/tests/injob/stand_in.py", run_name="_gitm.stand_in")
stand_in["stand_in_for_the_card"]()  # which shows no activity, so there is no survey
model = torch.nn.Sequential(*(each for _ in range(20) for each in (torch.nn.Linear(4, 4), torch.nn.Tanh())))
def region(x):
    return model(x)
written = region.__code__
while region.__code__ is written:
    time.sleep(0.01)
with torch.no_grad():
    for _ in range(8):
        region(torch.ones(4))
print(stand_in["levers"]()[0]._context.graphs.functions())
"""
    done = user.run("python", user.write("job.py", program), env=ordered("use.graphs", functions=["__main__:region"]))
    assert done.stdout == "['__main__:region']\n"


@on_the_cpu
@pytest.mark.parametrize(("remembered", "tried"), [("inner", ["inner"]), ("gone", ["inner", "outer"])])
def test_a_nested_functions_name_spares_the_other_functions_of_a_survey(user, ordered, remembered, tried):
    program = f"""
import runpy, time, torch
stand_in = runpy.run_path("{ROOT}/tests/injob/stand_in.py", run_name="_gitm.stand_in")
stand_in["stand_in_for_the_card"]()
def make():
    def inner(x):
        return time.sleep(0.001) or x.sin()
    def outer(x):
        return inner(x).cos()
    return inner, outer
functions, [lever] = make(), stand_in["levers"]()
written = [each.__code__ for each in functions]
lever._survey.start()
functions[1](torch.ones(4))
lever._survey.stop()
print([each.__name__ for each, code in zip(functions, written) if each.__code__ is not code])
"""
    env = ordered("use.graphs", functions=[f"__main__:make.<locals>.{remembered}"])
    assert user.run("python", user.write("job.py", program), env=env).stdout == f"{tried}\n"
