"""Configs and guards for recurrence.cuh."""

from dataclasses import dataclass, replace

from ...problems import Recurrence
from ...problems.kinds.recurrence import GATES
from ...support import dims
from ...support.gpu import Gpu
from ..base import Backend, Config, Kernel, ceil_div
from ..source import config_struct

THREADS = 256
MOST_HIDDEN = 2048
_FLOAT4 = 16  # bytes of a unit's four gates, or of its state in a block's four sequences


@dataclass(frozen=True)
class Recurrent(Config):
    kind = "recurrence"

    cluster: int  # blocks that share the hidden units of four sequences
    kept: int  # rows of the weights in each thread's registers, at most
    sends: bool = (
        False  # whether blocks wait for the state's bytes, and not at the cluster's barrier
    )


@dataclass(frozen=True)
class _Layout:
    hidden: int
    units: int  # of each block
    slices: int  # of a unit's sum, each for one thread
    kept: int

    @staticmethod
    def of(problem: Recurrence, config: Recurrent) -> "_Layout":
        units = ceil_div(problem.hidden, config.cluster)
        slices = min(max(THREADS // units, 1), 8)
        kept = min(config.kept, problem.hidden // slices) if units <= THREADS else 0
        return _Layout(problem.hidden, units, slices, kept)

    @property
    def state_bytes(self) -> int:
        """Two copies of the state and one after the reset gate, the partial sums and the inboxes."""
        return _FLOAT4 * (1 + 3 * self.hidden + 4 * self.slices * self.units)

    def held_rows(self, gpu: Gpu) -> int:
        """Of the weights, in shared memory. The rest are read through the cache at each step."""
        room = (gpu.shared_bytes - self.state_bytes) // (_FLOAT4 * self.units)
        return min(room, self.hidden - self.kept * self.slices)


class FusedRecurrence(Backend[Recurrence, Recurrent]):
    name = "cuda"
    takes = (Recurrence,)
    config_kinds = (Recurrent,)

    def refusal(self, problem: Recurrence, gpu: Gpu) -> str | None:
        if reason := super().refusal(problem, gpu):
            return reason
        if problem.hidden > MOST_HIDDEN or not self.configs(problem, gpu, problem):
            return f"a state of {problem.hidden} does not fit in the shared memory of {gpu.name}"
        return None

    def configs(self, problem: Recurrence, gpu: Gpu, typical: Recurrence) -> list[Recurrent]:
        # A cluster's barrier costs more than a small state's whole product.
        if gpu.arch < 90 or problem.hidden <= 64:
            every = [Recurrent(1, 32), Recurrent(1, 14)]
        else:
            # Large clusters are quicker only while each block has an SM to itself.
            clusters = ceil_div(dims.largest(typical.batch), 4) * len(problem.reverse)
            is_crowded = 8 * clusters > 0.8 * gpu.sm_count and problem.hidden <= 256
            every = [Recurrent(8, 14), Recurrent(4, 32)][:: -1 if is_crowded else 1]
            every += [Recurrent(8, 32)]
            every += [replace(c, sends=True) for c in every] + [Recurrent(1, 32)]
        return [c for c in every if _Layout.of(problem, c).state_bytes <= gpu.shared_bytes]

    def kernel(self, problem: Recurrence, config: Recurrent, gpu: Gpu) -> Kernel:
        layout = _Layout.of(problem, config)
        held = layout.held_rows(gpu)
        shared_bytes = layout.state_bytes + _FLOAT4 * held * layout.units
        # Clusters leave some SMs unused. With two blocks on an SM, one wave still holds them all.
        is_small = layout.kept <= 14 and layout.units <= 64 and 2 * shared_bytes < gpu.shared_bytes
        values = {
            "Cell": list(GATES).index(problem.cell),
            "Gates": GATES[problem.cell],
            "Hidden": problem.hidden,
            "Directions": len(problem.reverse),
            "FirstIsReverse": problem.reverse[0],
            "Cluster": config.cluster,
            "Threads": THREADS,
            "Units": layout.units,
            "Slices": layout.slices,
            "HeldRows": held,
            "Kept": layout.kept,
            "Sends": config.sends,
            "Occupancy": 1 + is_small,
        }
        return Kernel(
            problem,
            "rows/recurrence.cuh",
            "recurrence<Config, kSharedBytes>",
            config_struct({}, values),
            shared_bytes=shared_bytes,
        )
