"""The case of `shmharness bench pipe` that writes and reads frames in place."""

import json

from support import shmharness


def test_frames_in_place_are_compared_with_the_copying_path():
    done = shmharness("bench", "pipe", "--only", "frame", "--rounds", 1, "--seconds", 0, "--json")
    assert done.returncode == 0, done.stderr
    (case,) = json.loads(done.stdout)["cases"]
    figures = {each["peer"]: each["figure"] for each in case["peers"]}
    assert min(case["ours"], figures["shmtransport, copying"]) > 0
