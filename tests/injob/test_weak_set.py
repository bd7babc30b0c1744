import sys

from gitmd.injob.torchutil.weak_set import WeakSet


class Member:
    pass


def test_a_member_leaves_when_it_dies_and_no_python_runs_in_which_a_signal_could_be_lost():
    members, stays, goes, calls = WeakSet(), Member(), Member(), []
    for each in (stays, goes, goes, stays):
        members.add(each)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    del goes
    sys.setprofile(None)
    assert (list(members), len(members), calls) == ([stays], 1, [])
