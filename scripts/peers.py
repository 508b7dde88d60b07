"""What a user would run instead: PyTorch in fp16 or fp8, compiled, under a CUDA graph."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
from torch import nn


def microseconds(call: Callable[[], Any], repeats: int = 100) -> float:
    """The median between CUDA events around one call to an idle GPU, so host time counts too."""
    times = []
    for _ in range(repeats + 10):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times[10:])


def back_to_back(call: Callable[[], Any], rounds: int = 5, calls: int = 20) -> float:
    """Microseconds for each call of a busy caller: the median of rounds, after one to warm up."""
    times = []
    for _ in range(1 + rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times[1:])


@torch.no_grad()
def graphed(call: Callable[[], Any], launches: int = 1) -> Callable[[], Any]:
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(launches):
            call()
    return lambda keep_alive=call: graph.replay()  # type: ignore[misc]


class EncoderLayer(nn.Module):
    """With Q, K and V merged, and fused attention that takes a mask."""

    linear: Callable[[int, int], nn.Module] = nn.Linear

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.qkv, self.out = self.linear(hidden, 3 * hidden), self.linear(hidden, hidden)
        self.up, self.down = self.linear(hidden, 4 * hidden), self.linear(4 * hidden, hidden)
        self.first, self.second = nn.LayerNorm(hidden), nn.LayerNorm(hidden)

    def forward(self, x: Any, mask: Any) -> Any:
        batch, length, hidden = x.shape
        q, k, v = self.qkv(x).view(batch, length, 3, 12, hidden // 12).permute(2, 0, 3, 1, 4)
        context = nn.functional.scaled_dot_product_attention(q, k, v, mask)
        x = self.first(x + self.out(context.transpose(1, 2).reshape(batch, length, hidden)))
        return self.second(x + self.down(nn.functional.gelu(self.up(x))))


def _stack(
    kind: type[EncoderLayer], hidden: int, depth: int, tokens: tuple[int, ...], mask: Any
) -> list[Callable[[], Any]]:
    """With and without torch.compile, as either can be the faster."""
    torch._dynamo.config.cache_size_limit = 64
    with torch.device("cuda"):
        layers = [kind(hidden).half() for _ in range(depth)]
        table, ids = nn.Embedding(30522, hidden).half(), torch.randint(0, 30522, tokens)

    def run(step: Any) -> None:
        x = table(ids)
        for layer in layers:
            x = step(layer, x, mask)

    steps = torch.compile(kind.forward, dynamic=False), kind.forward
    return [graphed(lambda step=step: run(step)) for step in steps]


class Fp8Linear(nn.Module):
    """With one fixed scale for each tensor, which is the cheapest form of fp8."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weights = (4 * torch.randn(outputs, inputs)).to(torch.float8_e4m3fn)
        self.bias, self.scale = torch.zeros(outputs, dtype=torch.half), torch.tensor(0.05)

    def forward(self, x: Any) -> Any:
        rows = (2 * x).clamp(-448, 448).to(self.weights.dtype).flatten(0, -2)
        scales = self.scale, self.scale
        y = torch._scaled_mm(
            rows, self.weights.t(), *scales, self.bias, out_dtype=torch.half, use_fast_accum=True
        )
        return y.unflatten(0, x.shape[:-1])


class Fp8Layer(EncoderLayer):
    linear = Fp8Linear


def encoder(
    hidden: int, depth: int, batch: int, length: int, fp8: bool = False
) -> list[Callable[[], Any]]:
    mask = torch.zeros(batch, 1, 1, length, dtype=torch.half, device="cuda")
    return _stack(Fp8Layer if fp8 else EncoderLayer, hidden, depth, (batch, length), mask)


class PackedLayer(EncoderLayer):
    """The same on real tokens alone, with FlashAttention's kernel for varied lengths."""

    def forward(self, x: Any, mask: Any) -> Any:
        starts, longest = mask
        q, k, v = self.qkv(x).view(len(x), 3, 12, -1).unbind(1)
        context = torch.ops.aten._flash_attention_forward(
            q, k, v, starts, starts, longest, longest, 0.0, False, False
        )[0]
        x = self.first(x + self.out(context.reshape(x.shape)))
        return self.second(x + self.down(nn.functional.gelu(self.up(x))))


def packed_encoder(hidden: int, depth: int, lengths: list[int]) -> list[Callable[[], Any]]:
    starts = torch.tensor([0, *lengths], device="cuda").cumsum(0).int()
    return _stack(PackedLayer, hidden, depth, (sum(lengths),), (starts, max(lengths)))


@torch.no_grad()
def whole_module(net: Any, inputs: list[Any]) -> Callable[[], Any]:
    """Compiled as one graph, with frozen weights; channels-last, if it takes images."""
    torch._inductor.config.freezing, torch._inductor.config.compile_threads = True, 1
    net = net.cuda().half()
    inputs = [x.cuda().half() if x.is_floating_point() else x.cuda() for x in inputs]
    if inputs[0].ndim == 4:
        torch.backends.cudnn.benchmark = True
        net, inputs[0] = (each.to(memory_format=torch.channels_last) for each in (net, inputs[0]))
    compiled = torch.compile(net, dynamic=False)
    return graphed(lambda: compiled(*inputs))


def resnet50(batch: int) -> list[Callable[[], Any]]:
    import torchvision
    from torch.fx.experimental.optimization import fuse

    torch.backends.cudnn.benchmark = True
    net = (
        fuse(torchvision.models.resnet50().eval())
        .cuda()
        .half()
        .to(memory_format=torch.channels_last)
    )
    x = torch.randn(batch, 3, 224, 224, device="cuda").half().to(memory_format=torch.channels_last)
    return [graphed(lambda each=each: each(x)) for each in (torch.compile(net, dynamic=False), net)]
