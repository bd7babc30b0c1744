"""The fuzz targets, briefly and always on the same inputs."""

import random
import struct
import subprocess

import pytest

from gitmd.policy import document
from gitmd.policy.model import Policy
from tests.fuzz import client
from tests.fuzz.mutate import mutate
from tests.fuzz.targets import TARGETS


def inputs(seeds, count):
    chance = random.Random(0)
    return [*seeds, *(mutate(chance.choice(seeds), chance) for _ in range(count))]


@pytest.mark.parametrize("name", TARGETS)
def test_a_reader_bears_damaged_input(tmp_path, name):
    with TARGETS[name](tmp_path) as (seeds, function):
        for data in inputs(seeds, 50):
            function(data)


def test_the_shims_client_bears_damaged_replies(tmp_path):
    given = inputs(client.SEEDS, 1000)
    stream = b"".join(struct.pack("I", len(data)) + data for data in given)
    env = {"ASAN_OPTIONS": "detect_leaks=0"}  # which needs ptrace
    done = subprocess.run([client.build(tmp_path, "cc")], input=stream, cwd=tmp_path, env=env, capture_output=True)
    assert (done.stderr.decode(), done.returncode, int(done.stdout)) == ("", 0, len(given))


@pytest.mark.parametrize(
    ("sound", "found"),
    [(b'"reason": "', b'"reason": "\xff'), (b'"serialized_concurrency": 1.0', b'"serialized_concurrency": NaN')],
)
def test_one_users_profile_cannot_break_everyones_listings(tmp_path, sound, found):
    with TARGETS["requests"](tmp_path) as (seeds, send):
        [profile] = [seed for seed in seeds if seed.startswith(b"op=profile") and sound in seed]
        assert send(profile.replace(sound, found, 1))["op"] == ["error" if b"NaN" in found else "answer"]


def test_a_heap_of_brackets_is_refused_before_yaml_sees_it(monkeypatch):
    monkeypatch.delattr(document.yaml, "compose")
    with pytest.raises(document.DocumentError, match="nested over"):
        document.parse(b"# ]]]\na: " + b"[" * 65, "file", Policy)
