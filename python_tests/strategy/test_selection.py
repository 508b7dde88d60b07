"""Which backend takes what, and why."""

import dataclasses

import pytest

from python_tests.kernel_cases import CASES
from tvm_int8cuda.backends.base import Config
from tvm_int8cuda.backends.gemm import mma, wgmma
from tvm_int8cuda.backends.registry import BACKENDS
from tvm_int8cuda.problems import Attention, Conv2d, Epilogue, Gemm, Window, serial
from tvm_int8cuda.strategy.choice import Choice
from tvm_int8cuda.strategy.records import Record, append
from tvm_int8cuda.strategy.selection import Strategy, _shipped
from tvm_int8cuda.support.dims import Symbol, variable
from tvm_int8cuda.support.gpu import Gpu

HOPPER = Gpu(90)
DENSE = Gemm(128, 768, 768, constant_b=True)
CONV = Conv2d(16, 32, 32, 3, 32, Window((3, 3)), a_dtype="uint8", constant_b=True)
PER_TENSOR = dataclasses.replace(CONV, epilogue=Epilogue("int8"), per_tensor=True)
FOR_GEMMS = ["cutlass", "cublas", "tensorcore", "dp4a"]


@pytest.mark.parametrize(
    ("problem", "arch", "expected"),
    [
        (DENSE, 90, FOR_GEMMS),
        (DENSE, 75, FOR_GEMMS),
        (Gemm(1024, 236, 128, batch=16), 80, FOR_GEMMS),
        (Gemm(8, 32, 16), 90, FOR_GEMMS),
        (Gemm(31, 29, 23), 90, ["cutlass", "tensorcore", "dp4a"]),
        (Gemm(1, 2, 10), 90, ["cutlass", "dp4a"]),
        (Gemm(64, 64, 64, b_dtype="uint8"), 90, ["cutlass", "cublas", "dp4a"]),
        (Gemm(variable(Symbol(0, 99)), 64, 64), 90, ["cutlass", "cublas"]),
        (DENSE, 61, ["dp4a"]),
        (DENSE, 0, ["dp4a"]),
        (CONV, 90, ["cutlass", "cudnn"]),
        (PER_TENSOR, 90, ["cutlass", "cudnn", "cudnn_int8x32"]),
        (dataclasses.replace(CONV, constant_b=False), 90, ["cutlass"]),
        (Gemm(2**31, 8, 8), 90, []),
    ],
)
def test_every_eligible_backend_is_a_candidate(problem, arch, expected):
    assert [backend.name for backend in Strategy(Gpu(arch)).candidates(problem)] == expected


@pytest.mark.parametrize("name", BACKENDS)
def test_each_backend_can_win_by_preference_and_by_measurement(name, tmp_path):
    problem = {"cudnn": CONV, "cudnn_int8x32": PER_TENSOR}.get(name, DENSE)
    assert Strategy(HOPPER, [name, *BACKENDS]).choose(problem).backend.name == name
    for backend in Strategy(HOPPER).candidates(problem):
        config = backend.configs(problem, HOPPER, problem)[-1].to_json()
        time = 1.0 if backend.name == name else 2.0
        append(
            tmp_path / "r",
            Record(serial.encode(problem), "sm_90", "card", backend.name, config, "ok", time),
        )
    choice = Strategy(HOPPER, records=tmp_path / "r").choose(problem)
    assert (choice.backend.name, choice.variants[0].origin) == (name, "tuning records")
    verdicts = {other: reason.split(":")[0] for other, reason in choice.reasons}
    assert verdicts.pop(name) == "taken"
    assert set(verdicts.values()) == {"passed over", "not eligible"}
    assert Choice.loads(choice.dumps()) == choice


def test_a_config_that_is_recorded_as_wrong_is_never_the_default(tmp_path):
    default = Strategy(HOPPER).choose(DENSE).variants[0].config
    append(
        tmp_path / "r",
        Record(serial.encode(DENSE), "sm_90", "card", "cutlass", default.to_json(), "wrong"),
    )
    assert Strategy(HOPPER, records=tmp_path / "r").choose(DENSE).variants[0].config != default


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"stages": 9}, "shared memory"),
        ({"stages": 1}, "two stages"),
        ({"multicast": 3}, "cluster"),
        ({"multicast": 2, "split": 2}, "cluster"),
        ({"split": 4, "tile_n": 16}, "equal shares"),
        ({"tile_n": 256}, "registers"),
        ({"tile_n": 40}, "no such tile"),
    ],
)
def test_hopper_guards(change, reason):
    good = wgmma.Wgmma(128, 128, stages=4)
    assert wgmma.refusal(DENSE, good, HOPPER) is None
    assert reason in wgmma.refusal(DENSE, dataclasses.replace(good, **change), HOPPER)
    assert "16 bytes" in wgmma.refusal(Gemm(8, 8, 24), good, HOPPER)


def test_no_tile_side_exceeds_128_at_alignment_1_and_the_guard_does_not_leak():
    configs = mma.configs(CONV, HOPPER, CONV)
    sides = {
        width: max(max(c.tile_m, c.tile_n) for c in configs if c.alignment == width)
        for width in (1, 4)
    }
    assert sides == {1: 128, 4: 256}
    assert "128" in mma.refusal(CONV, mma.Mma(256, 64, 4, 1, 2, 1), HOPPER)
    with pytest.raises(dataclasses.FrozenInstanceError):
        configs[0].tile_m = 1


def test_a_free_size_gets_a_config_for_each_range_of_its_values():
    length = variable(Symbol(0, 700))
    choice = Strategy(HOPPER).choose(
        Attention(2, 4, length, length, 64, "int8", "int8", "int8", (256,) * 3)
    )
    *short, long = choice.variants
    assert (long.up_to, long.config.one_chunk) == (700, False)
    assert short
    assert all(v.config.keys * getattr(v.config, "key_warps", 1) >= v.up_to for v in short)


def test_every_shipped_default_is_a_config_that_is_still_offered():
    records = [record for group in _shipped("sm_90")._by_problem.values() for record in group]
    assert records
    for record in records:
        (variant,) = Strategy(HOPPER).choose(serial.decode(record.problem)).variants
        assert (variant.config, variant.origin) == (
            Config.from_json(record.config),
            "shipped defaults",
        )


@pytest.mark.parametrize("case", CASES[::3], ids=str)
def test_every_guess_would_be_accepted_from_a_record(case):
    problem, gpu = case.problem, Gpu(case.arch)
    (backend,) = Strategy(gpu, case.backend).candidates(problem)
    for config in backend.configs(problem, gpu, problem)[:20]:
        assert Config.from_json(config.to_json()) == config
        assert backend.config_refusal(problem, config, gpu, problem) is None


@pytest.mark.parametrize("arch", [86, 89])
def test_two_blocks_of_a_large_tile_share_an_sm_with_99_kib(arch):
    problem = Gemm(4096, 2304, 768, constant_b=True, epilogue=Epilogue("int8"))
    configs = mma.configs(problem, Gpu(arch), problem)
    best = next(c for c in configs if (c.tile_m, c.tile_n) == (128, 128))
    assert best.occupancy == 2
    assert 2 * (best.shared_bytes(problem) + 1024) <= 100 * 1024
