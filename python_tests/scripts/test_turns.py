"""The benchmark's processes: turns, failures and the deadline."""

import multiprocessing
import os
import time

from scripts.turns import Job, run_jobs


def test_nothing_else_runs_during_a_turn():
    count = multiprocessing.RawValue("q")

    def counts(turn):
        end = time.monotonic() + 2
        while time.monotonic() < end:
            count.value += 1
        return {}

    def watches(turn):
        while not count.value:
            time.sleep(0.01)
        with turn:
            time.sleep(0.1)
            before = count.value
            time.sleep(0.2)
            return {"meanwhile": count.value - before}

    results = dict(run_jobs({"counts": Job(counts), "watches": Job(watches)}, 2, 60))
    assert results["watches"]["meanwhile"] == 0
    assert "error" not in results["counts"]


def test_each_job_gets_a_result_whatever_happens_to_the_others():
    jobs = {
        "raises": Job(lambda turn: {}["key"]),
        "follows": Job(lambda turn: {}, after="raises"),
        "dies": Job(lambda turn: os._exit(7)),
        "hangs": Job(lambda turn: time.sleep(100)),
        "first": Job(lambda turn: {}),
        "second": Job(lambda turn: {}, after="first"),
    }
    errors = {key: result.get("error") for key, result in run_jobs(jobs, 2, 3)}
    assert errors == {
        "raises": "KeyError: 'key'",
        "follows": "KeyError: 'key'",
        "dies": "its process died with status 7",
        "hangs": "unfinished at the deadline",
        "first": None,
        "second": None,
    }
