"""The tuner. Without a GPU, its workers run launchers that are written for the CPU."""

import contextlib
import itertools
import math
import subprocess
import time

import pytest

import tvm_int8cuda
from python_tests.generator import quantized
from python_tests.generator.case import Case
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.backends.base import Kernel
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.problems import Gemm
from tvm_int8cuda.strategy.records import read
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import Device, Gpu
from tvm_int8cuda.toolchain.build import compile_unit
from tvm_int8cuda.toolchain.locate import find_cxx
from tvm_int8cuda.tuning.remote import Tracker, remote_unit
from tvm_int8cuda.tuning.tuner import Session, tasks_of
from tvm_int8cuda.tuning.worker import Outcome, Worker

PROBLEM = Gemm(3, 4, 5)
KERNEL = Kernel(PROBLEM, "", "on the CPU")
SOURCE = """
#include <cstdint>
#include <cstdlib>
#include <unistd.h>
using Launcher = const char*(void* const*, const int64_t*, void*, void*);
extern "C" const char* %s(void* const* t, const int64_t* s, void*, void*) {
  for (int i = 0; i < s[1] * s[2]; ++i) {
    int& sum = ((int*)t[11])[i] = 0;
    for (int k = 0; k < s[3]; ++k)
      sum += ((int8_t*)t[0])[i / s[2] * s[3] + k] * ((int8_t*)t[1])[i %% s[2] * s[3] + k];
  }
  %s;
  return nullptr;
}
extern "C" const char* int8cuda_measure(Launcher* launch, int64_t, void* const* t, const int64_t*,
                                        const int64_t* s, int64_t, double* seconds) {
  return *seconds = 7e-6, launch(t, s, nullptr, nullptr);
}
"""
FAULTS = {
    "wrong": "++*(int*)t[11]",
    "failed": 'return "refused"',
    "crashed": "abort()",
    "hung": "sleep(99)",
    "ok": "",
}


def library(folder, status, *objects):
    (folder / "k.cc").write_text(SOURCE % (KERNEL.name, FAULTS[status]))
    path = folder / f"{status}.so"
    subprocess.run(
        [find_cxx(), "-shared", "-fPIC", folder / "k.cc", *objects, "-o", path], check=True
    )
    return path


def test_a_wrong_crashing_or_hanging_candidate_is_reported_and_survived(tmp_path):
    with contextlib.closing(Worker(timeout=2)) as worker:
        outcomes = [worker.measure(library(tmp_path, status), PROBLEM, KERNEL) for status in FAULTS]
    assert [outcome.status for outcome in outcomes] == list(FAULTS)
    assert outcomes[-1].microseconds == 7


@pytest.fixture
def tracker(monkeypatch):
    pytest.importorskip("tornado", reason="needs the extra rpc")
    from tvm import rpc
    from tvm.rpc.tracker import Tracker as Listener

    monkeypatch.setenv("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")  # as docs/tuning.md says
    listener = Listener("127.0.0.1", 9290, 9390, silent=True)
    address = "127.0.0.1", listener.port
    servers = [
        rpc.Server("127.0.0.1", 9391, 9490, tracker_addr=address, key="gpu", silent=True)
        for _ in range(2)
    ]
    found = Tracker(*address, "gpu")
    for _ in range(100):
        with contextlib.suppress(Int8CudaError):
            if found.servers() == 2:
                break
        time.sleep(0.1)
    yield found
    for each in (*servers, listener):
        each.terminate()


def test_candidates_are_measured_through_a_tracker(tracker, tmp_path):
    from tvm_int8cuda.toolchain.build import link_object

    assert tracker.servers() == 2
    packed = link_object([compile_unit(remote_unit(KERNEL, Gpu(90)))])
    with contextlib.closing(Worker(tracker, timeout=20)) as worker:
        statuses = ("wrong", "crashed", "failed", "ok")
        outcomes = [
            worker.measure(library(tmp_path, status, packed), PROBLEM, KERNEL)
            for status in statuses
        ]
    assert [outcome.status for outcome in outcomes] == ["wrong", "failed", "failed", "ok"]
    with pytest.raises(Int8CudaError, match="no server with the key 'other'"):
        Tracker(tracker.host, tracker.port, "other").servers()


class Scripted:
    """A worker with no GPU: it gives the times of a list, and is killed when that ends."""

    def __init__(self, times):
        self.times = iter(times)

    def measure(self, *_):
        if (microseconds := next(self.times, None)) is None:
            raise Int8CudaError("killed")
        return Outcome("ok", microseconds)

    def close(self):
        self.times = iter(())


def session_for(path, times, monkeypatch):
    monkeypatch.setattr(Session, "build", lambda self, candidate: (None, None))
    case = Case(8, quantized.ties)
    plan = make_plan(case.model, Gpu(90), Options(**case.options, backends="cutlass,dp4a"))
    (task,) = tasks_of(plan)
    return Session(path, Device("card", Gpu(90)), [Scripted(times)], remote=False), task


def test_an_interrupted_run_resumes_and_its_best_is_applied(tmp_path, monkeypatch):
    path = tmp_path / "records.jsonl"
    session, task = session_for(path, [5, 4, 6], monkeypatch)
    with pytest.raises(Int8CudaError, match="killed"):
        session.run([task], math.inf)
    path.write_text(path.read_text() + '{"version": 1, "prob')
    session, task = session_for(path, [9] * 999, monkeypatch)
    session.run([task], math.inf)
    measured = [(record.backend, str(record.config)) for record in read(path)]
    assert len(measured) == len(set(measured)) == sum(map(len, task.rounds))
    assert (session.row(task)["before"], session.row(task)["after"]) == (5, 4)
    assert Strategy(Gpu(90), records=path).choose(task.default.problem).backend.name == "dp4a"


@pytest.mark.parametrize(("rival", "whole_model_slower"), [(4.95, False), (3, True)])
def test_the_default_is_kept_against_noise_and_against_a_slower_model(
    rival, whole_model_slower, tmp_path, monkeypatch
):
    session, task = session_for(tmp_path / "r.jsonl", [5, rival, *[9] * 999], monkeypatch)
    session.run([task], math.inf)
    session.settle(task, keep_default=whole_model_slower)
    choice = Strategy(Gpu(90), records=tmp_path / "r.jsonl").choose(task.default.problem)
    assert (choice.backend.name, choice.variants[0].config) == ("cutlass", task.default.config)


def test_a_spent_budget_measures_nothing(tmp_path, monkeypatch):
    session, task = session_for(tmp_path / "r.jsonl", [], monkeypatch)
    session.run([task], time.monotonic())
    assert not session.outcomes


@pytest.mark.gpu
@pytest.mark.parametrize("remote", [False, True])
def test_tuning_on_the_gpu(remote, request, tmp_path, monkeypatch):
    # A count ends the search, and not the budget, which a busy machine spends before it measures.
    pending = Session.pending
    monkeypatch.setattr(Session, "pending", lambda *given: itertools.islice(pending(*given), 3))
    case, records = Case(8, quantized.ties), tmp_path / "records.jsonl"
    where = request.getfixturevalue("tracker") if remote else None
    rpc = {"rpc": f"{where.host}:{where.port}", "rpc_key": "gpu"} if where else {}
    result = tvm_int8cuda.tune(
        case.model, records, **case.options, backends="dp4a", budget=600, **rpc
    )
    assert set(result["measured"]) == {"ok"}
    assert result["problems"][0]["after"] <= result["problems"][0]["before"]
    model = tvm_int8cuda.compile(case.model, **case.options, records=records)
    assert "tuning records" in [kernel.get("config_from") for kernel in model.inspect()["kernels"]]
    case.check(model(case.feeds))
