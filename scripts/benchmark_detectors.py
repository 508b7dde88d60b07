"""Times one of the zoo's detectors, with its last steps, beside PyTorch in fp16.

python -m scripts.benchmark_detectors yolo-nms|rtdetr MODEL.so [--batch 8] [--after FILE]

MODEL.so is the zoo's model, quantized and compiled for that batch size. PyTorch runs under
torch.compile and a CUDA graph. YOLO's suppression cannot be in that graph, and is torchvision's.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import tvm_int8cuda
from models.zoo import catalogue, detectors
from scripts import peers


def suppressed(boxes: Any, scores: Any, kinds: Any) -> Any:
    """All images in one call, and with no limit on their boxes, which is PyTorch's quickest way."""
    from torchvision.ops import batched_nms

    images, places = torch.nonzero(scores > detectors.LEAST_SCORE, as_tuple=True)
    rows = torch.cat((boxes, kinds[..., None], scores[..., None]), 2)[images, places]
    groups = images + len(boxes) * rows[:, 4].long()
    return rows[batched_nms(rows[:, :4], rows[:, 5], groups, detectors.MOST_OVERLAP)]


def peer_calls(name: str, images: Any) -> dict[str, Callable[[], Any]]:
    torch._inductor.config.freezing = torch.backends.cudnn.benchmark = True
    net: Any = catalogue.load(name, 3).cuda().half().get_submodule("model")
    net, images = (each.to(memory_format=torch.channels_last) for each in (net, images.half()))
    if name == "rtdetr":  # it makes tensors on the host, so PyTorch must place the CUDA graphs
        whole = torch.compile(net, dynamic=False, mode="reduce-overhead")
        return {"fp16": lambda: whole(images)}
    compiled, results = torch.compile(net.candidates, dynamic=False), list[Any]()
    replay = peers.graphed(lambda: results.append(compiled(images)))
    return {"fp16": lambda: (replay(), suppressed(*results[-1])), "fp16 to its boxes": replay}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=("yolo-nms", "rtdetr"))
    parser.add_argument("model", type=Path)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--after", type=Path, help="prepare, then wait until this file exists")
    args = parser.parse_args()
    batch = args.batch
    images = torch.from_numpy(catalogue.sample(args.name, batch)["pixel_values"]).cuda()
    calls = peer_calls(args.name, images)
    for call in [*calls.values()] * 3:
        call()
    while args.after and not args.model.exists():  # it may be compiled meanwhile
        time.sleep(0.1)
    model = tvm_int8cuda.load(args.model)
    calls = {"ours": lambda: model(pixel_values=images), **calls}
    print(f"{args.name}:{batch} gives {tuple(calls['ours']()['output'].shape)}", flush=True)
    while args.after and not args.after.exists():
        time.sleep(0.1)
    for side, call in calls.items():
        print(f"{args.name}:{batch} {side}: {peers.microseconds(call, 50):,.0f} µs", flush=True)


if __name__ == "__main__":
    main()
