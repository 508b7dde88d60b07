"""Gives max pooling of bytes to a kernel that loads many channels at once, as TVM's does not."""

from ...graph.ir import Graph
from ...graph.kernels import KernelCall, substitute
from ...problems import MaxPool
from ...problems.base import BYTES
from ...strategy.selection import Strategy
from ...support import dims


def offload_pools(graph: Graph, strategy: Strategy) -> None:
    for pool in graph.find("max_pool"):
        (x,) = pool.inputs
        if x.dtype not in BYTES:
            continue
        (images, height, width, channels), window = x.shape, pool.attrs["window"]
        problem = MaxPool(images, height, width, dims.largest(channels), x.dtype, window)
        if strategy.takes(problem):
            substitute(graph, pool, KernelCall(problem, {"x": x}).outputs()["out"])
