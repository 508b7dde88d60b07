"""The zoo's networks that transformers lacks."""

import torch
from torch import Tensor, nn


class NomicLayer(nn.Module):
    def __init__(self, d: int = 768, heads: int = 12, inner: int = 3072) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(d, 3 * d, bias=False), nn.Linear(d, d, bias=False)
        self.up, self.gate = nn.Linear(d, inner, bias=False), nn.Linear(d, inner, bias=False)
        self.down = nn.Linear(inner, d, bias=False)
        self.n1, self.n2 = nn.LayerNorm(d), nn.LayerNorm(d)

    def forward(self, x: Tensor, mask: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        b, s, _ = x.shape
        q, k, v = self.qkv(x).view(b, s, 3, self.heads, 64).permute(2, 0, 3, 1, 4).unbind(0)
        q, k = (t * cos + torch.cat((-t[..., 32:], t[..., :32]), -1) * sin for t in (q, k))
        a = (
            nn.functional.scaled_dot_product_attention(q, k, v, mask)
            .transpose(1, 2)
            .reshape(b, s, 768)
        )
        x = self.n1(x + self.out(a))
        return self.n2(x + self.down(self.up(x) * nn.functional.silu(self.gate(x))))


class Nomic(nn.Module):
    """nomic-embed-text: post-norm, RoPE, SwiGLU."""

    def __init__(self, words: int, layers: int) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(words, 768), nn.LayerNorm(768)
        self.layers = nn.ModuleList(NomicLayer() for _ in range(layers))
        angles = torch.outer(torch.arange(2048.0), 1000 ** (-torch.arange(0, 64, 2) / 64)).repeat(
            1, 2
        )
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        x, s = self.norm(self.embed(ids)), ids.shape[1]
        mask = (1 - mask[:, None, None, :].to(x.dtype)) * -1e4
        for layer in self.layers:
            x = layer(x, mask, self.cos[:s], self.sin[:s])
        return x


def cba(i: int, o: int, k: int = 1, s: int = 1, g: int = 1, act: type = nn.SiLU) -> nn.Module:
    """Convolution, batch norm and activation: channels in and out, kernel, stride and groups."""
    return nn.Sequential(
        nn.Conv2d(i, o, k, s, k // 2, groups=g, bias=False), nn.BatchNorm2d(o), act()
    )


class V3Block(nn.Module):
    """A row of MobileNetV3's table: in, kernel, expanded, out, squeeze-excite, hard swish, stride."""

    def __init__(self, i: int, k: int, e: int, o: int, se: int, hard: int, s: int) -> None:
        super().__init__()
        act, r = nn.Hardswish if hard else nn.ReLU, max(8, (e // 4 + 7) // 8 * 8)
        self.a = nn.Sequential(*([cba(i, e, act=act)] if e != i else []), cba(e, e, k, s, e, act))
        gate = (
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(e, r, 1),
            nn.ReLU(),
            nn.Conv2d(r, e, 1),
            nn.Hardsigmoid(),
        )
        self.se = nn.Sequential(*gate) if se else None
        self.b, self.skip = cba(e, o, act=nn.Identity), s == 1 and i == o

    def forward(self, x: Tensor) -> Tensor:
        y = self.a(x)
        y = self.b(y * self.se(y) if self.se else y)
        return x + y if self.skip else y


def mobilenetv3() -> nn.Module:
    rows = [(16, 3, 16, 16, 0, 0, 1), (16, 3, 64, 24, 0, 0, 2), (24, 3, 72, 24, 0, 0, 1),
            (24, 5, 72, 40, 1, 0, 2), (40, 5, 120, 40, 1, 0, 1), (40, 5, 120, 40, 1, 0, 1),
            (40, 3, 240, 80, 0, 1, 2), (80, 3, 200, 80, 0, 1, 1), (80, 3, 184, 80, 0, 1, 1),
            (80, 3, 184, 80, 0, 1, 1), (80, 3, 480, 112, 1, 1, 1), (112, 3, 672, 112, 1, 1, 1),
            (112, 5, 672, 160, 1, 1, 2), (160, 5, 960, 160, 1, 1, 1),
            (160, 5, 960, 160, 1, 1, 1)]  # fmt: skip
    return nn.Sequential(
        cba(3, 16, 3, 2, act=nn.Hardswish), *(V3Block(*r) for r in rows), cba(160, 960, act=nn.Hardswish),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000),
    )  # fmt: skip


class C2f(nn.Module):
    def __init__(self, i: int, o: int, n: int = 1, skip: bool = False) -> None:
        super().__init__()
        self.c, self.skip = o // 2, skip
        self.a, self.b = cba(i, o), cba((2 + n) * self.c, o)
        self.m = nn.ModuleList(
            nn.Sequential(cba(self.c, self.c, 3), cba(self.c, self.c, 3)) for _ in range(n)
        )

    def forward(self, x: Tensor) -> Tensor:
        y = list(self.a(x).split((self.c, self.c), 1))
        for m in self.m:
            y.append(y[-1] + m(y[-1]) if self.skip else m(y[-1]))
        return self.b(torch.cat(y, 1))


class Yolo(nn.Module):
    """YOLOv8s, up to the box distances and class scores."""

    def __init__(self, w: int = 32) -> None:
        super().__init__()
        self.up = nn.Upsample(scale_factor=2)
        self.p3 = nn.Sequential(cba(3, w, 3, 2), cba(w, 2 * w, 3, 2), C2f(2 * w, 2 * w, 1, True),
                                cba(2 * w, 4 * w, 3, 2), C2f(4 * w, 4 * w, 2, True))  # fmt: skip
        self.p4 = nn.Sequential(cba(4 * w, 8 * w, 3, 2), C2f(8 * w, 8 * w, 2, True))
        self.p5 = nn.Sequential(
            cba(8 * w, 16 * w, 3, 2), C2f(16 * w, 16 * w, 1, True), cba(16 * w, 8 * w)
        )
        self.sppf, self.u4, self.u3 = cba(32 * w, 16 * w), C2f(24 * w, 8 * w), C2f(12 * w, 4 * w)
        self.d3, self.n4 = cba(4 * w, 4 * w, 3, 2), C2f(12 * w, 8 * w)
        self.d4, self.n5 = cba(8 * w, 8 * w, 3, 2), C2f(24 * w, 16 * w)
        self.box, self.cls = (
            nn.ModuleList(
                nn.Sequential(cba(c * w, h, 3), cba(h, h, 3), nn.Conv2d(h, o, 1))
                for c in (4, 8, 16)
            )
            for h, o in ((64, 64), (128, 80))
        )
        self.dfl = nn.Conv2d(16, 1, 1, bias=False)
        self.dfl.weight.data[:] = torch.arange(16.0).view(1, 16, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        p3 = self.p3(x)
        p4 = self.p4(p3)
        y = [self.p5(p4)]
        for _ in range(3):
            y.append(nn.functional.max_pool2d(y[-1], 5, 1, 2))
        p5 = self.sppf(torch.cat(y, 1))
        p4 = self.u4(torch.cat((self.up(p5), p4), 1))
        p3 = self.u3(torch.cat((self.up(p4), p3), 1))
        p4 = self.n4(torch.cat((self.d3(p3), p4), 1))
        p5 = self.n5(torch.cat((self.d4(p4), p5), 1))
        maps = [
            torch.cat((b(p), c(p)), 1).flatten(2)
            for b, c, p in zip(self.box, self.cls, (p3, p4, p5), strict=True)
        ]
        box, cls = torch.cat(maps, 2).split((64, 80), 1)
        n = box.shape[0]
        box = self.dfl(box.view(n, 4, 16, -1).transpose(2, 1).softmax(1)).view(n, 4, -1)
        return torch.cat((box, cls.sigmoid()), 1)


class UNet(nn.Module):
    def __init__(self, bilinear: bool, w: int = 32) -> None:
        super().__init__()

        def two(i: int, o: int) -> nn.Module:
            return nn.Sequential(cba(i, o, 3, act=nn.ReLU), cba(o, o, 3, act=nn.ReLU))

        widths = [w, 2 * w, 4 * w, 8 * w]
        self.down = nn.ModuleList(
            two(i, o) for i, o in zip([3, *widths], [*widths, 16 * w], strict=True)
        )
        self.up = nn.ModuleList(
            nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(2 * c, c, 1))
            if bilinear else nn.ConvTranspose2d(2 * c, c, 2, 2) for c in widths[::-1]
        )  # fmt: skip
        self.merge, self.out = (
            nn.ModuleList(two(2 * c, c) for c in widths[::-1]),
            nn.Conv2d(w, 2, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat((skips.pop(), up(x)), 1))
        return self.out(x)
