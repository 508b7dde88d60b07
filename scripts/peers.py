"""What a user would run instead: PyTorch in fp16, compiled, under a CUDA graph."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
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

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.up, self.down = nn.Linear(hidden, 4 * hidden), nn.Linear(4 * hidden, hidden)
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


def encoder(hidden: int, depth: int, batch: int, length: int) -> list[Callable[[], Any]]:
    mask = torch.zeros(batch, 1, 1, length, dtype=torch.half, device="cuda")
    return _stack(EncoderLayer, hidden, depth, (batch, length), mask)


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
