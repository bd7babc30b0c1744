import pytest


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("run", 2, "COMMAND"),
        ("run --mode fast true", 2, "'fast' is not one of"),
        ("run --policy absent true", 2, "absent: no such file, and not a named policy (exact, "),
        ("run --policy ./ true", 2, "Is a directory"),
        ("run --policy bad.yaml touch ran", 2, "bad.yaml:2: unknown key 'numeric'; did you mean 'numerics'?"),
        ("run no-such-program", 127, "no-such-program: No such file"),
        ("run ./bad.yaml", 126, "Permission denied"),
        ("tune no-such-program", 2, "no such command"),
        ("policy check bad.yaml", 2, "bad.yaml:2:"),
        ("policy check /dev/zero", 2, "at most 32768 bytes"),
        ("report 123.batch", 1, "no job or run 123 of yours is in this ledger; unless the site shares one, ask on"),
        ("ledger why 123_4", 1, "no job or run 123_4 of yours is in this ledger; unless the site shares one"),
        ("ledger show nothing", 1, "no job or run nothing"),
        ("ledger revoke nothing", 1, "nothing of yours is verified"),
        ("ledger runs --limit 0", 2, "--limit"),
        ("ledger runs --since yesterday", 2, "'yesterday' is no date"),
        ("ledger runs --since 1d --until 2d", 2, "--since must come before --until"),
        ("ledger runs --user no-such-person", 2, "no user 'no-such-person'"),
        ("ledger runs --json --csv", 2, "not both"),
        pytest.param("ledger runs --account " + "x" * 257, 2, "1 to 256 characters", id="long account"),
        ("ledger savings --gpu-hour-rate nan", 2, "expected 0 to 1000000"),
        ("ledger savings --share 20%", 2, "--share needs"),
        ("ledger prune --before 2999-01-01", 2, "must lie in the past"),
        ("ledger export absent/file", 1, "No such file"),
    ],
)
def test_the_cause_is_named(user, arguments, status, cause):
    user.write("bad.yaml", "version: 1\nnumeric: exact\n")
    done = user.run("gitm", *arguments.split(), status=status)
    assert cause in done.stderr
    assert done.stdout == ""
    assert not (user.folder / "ran").exists()


def test_a_command_that_falls_back_to_an_empty_private_ledger_says_so(user):
    env = {"GITM_HOME": "", "XDG_STATE_HOME": str(user.folder), "SLURM_CONF": str(user.folder / "slurm.conf")}
    done = user.run("gitm", "ledger", "runs", "--json", env=env)
    assert done.stdout == "[]\n" and f"private ledger in {user.folder}/gitm, which is empty" in done.stderr
    user.run("gitm", "run", "python", "-c", "", env=env)
    assert user.run("gitm", "ledger", "runs", env=env).stderr == ""
