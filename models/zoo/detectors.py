"""Detectors with their last steps, as people export them. Each gives rows of detections."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from models.zoo.networks import Yolo

MOST_BOXES, MOST_OVERLAP, LEAST_SCORE = 100, 0.45, 0.25
CLASS_GAP = 4096  # pixels between the boxes of two classes, so that they never overlap


def _kept(boxes: Tensor, scores: Tensor) -> Iterator[int]:
    left = scores.argsort(descending=True, stable=True)[: int((scores > LEAST_SCORE).sum())]
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    while len(left):
        best, left = left[0], left[1:]
        yield int(best)
        low = torch.maximum(boxes[left, :2], boxes[best, :2])
        shared = (torch.minimum(boxes[left, 2:], boxes[best, 2:]) - low).relu().prod(1)
        left = left[shared <= MOST_OVERLAP * (areas[left] + areas[best] - shared)]


class _Suppression(torch.autograd.Function):
    """ONNX's NonMaxSuppression, for one class."""

    @staticmethod
    def forward(ctx: Any, boxes: Tensor, scores: Tensor) -> Tensor:
        rows = [
            (image, 0, place)
            for image in range(len(boxes))
            for place in itertools.islice(_kept(boxes[image], scores[image, 0]), MOST_BOXES)
        ]
        return torch.tensor(rows, dtype=torch.int64, device=boxes.device).reshape(-1, 3)

    @staticmethod
    def symbolic(g: Any, boxes: Any, scores: Any) -> Any:
        limits = (MOST_BOXES, MOST_OVERLAP, LEAST_SCORE)
        constants = (g.op("Constant", value_t=torch.tensor([each])) for each in limits)
        return g.op("NonMaxSuppression", boxes, scores, *constants)


class YoloWithSuppression(nn.Module):
    """A row is an image's index, a box's corners, its class and its score."""

    centres: Tensor
    strides: Tensor

    def __init__(self, side: int = 640) -> None:
        super().__init__()
        self.network = Yolo()
        for head in self.network.cls:  # as in a trained one, few boxes pass the threshold
            nn.init.constant_(head.get_parameter("2.bias"), -2.8)
        cells = [
            (x + 0.5, y + 0.5, stride)
            for stride in (8, 16, 32)
            for y in range(side // stride)
            for x in range(side // stride)
        ]
        self.register_buffer("centres", torch.tensor(cells).T[:2].contiguous())
        self.register_buffer("strides", torch.tensor(cells).T[2:].contiguous())

    def candidates(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each cell's box, best score and class. All before this has fixed shapes."""
        before, after, scores = self.network(x).split((2, 2, 80), 1)
        boxes = torch.cat((self.centres - before, self.centres + after), 1) * self.strides
        best, kinds = scores.max(1)
        return boxes.transpose(1, 2).float(), best.float(), kinds.float()

    def forward(self, x: Tensor) -> Tensor:
        boxes, scores, kinds = self.candidates(x)
        kept = _Suppression.apply(boxes + kinds[..., None] * CLASS_GAP, scores[:, None])
        rows = torch.cat((boxes, kinds[..., None], scores[..., None]), 2)
        return torch.cat((kept[:, :1].float(), rows[kept[:, 0], kept[:, 2]]), 1)


class RtDetr(nn.Module):
    """RT-DETR on ResNet-18. For each image, 300 rows of a box, a class and a score."""

    def __init__(self, layers: int) -> None:
        import transformers as tf

        super().__init__()
        widths = [64, 128, 256, 512]
        backbone = tf.RTDetrResNetConfig(
            depths=[2] * 4, hidden_sizes=widths, layer_type="basic", out_indices=[2, 3, 4]
        )
        config = tf.RTDetrConfig(
            backbone_config=backbone,
            encoder_in_channels=widths[1:],
            hidden_expansion=0.5,
            decoder_layers=min(layers, 3),
            num_labels=80,
            freeze_backbone_batch_norms=False,
        )
        self.network = tf.RTDetrForObjectDetection(config)

    def forward(self, x: Tensor) -> Tensor:
        found = self.network(pixel_values=x)
        queries, classes = found.logits.shape[1:]
        scores, places = found.logits.sigmoid().flatten(1).topk(int(queries))
        boxes = found.pred_boxes.gather(1, (places // classes)[..., None].expand(-1, -1, 4))
        return torch.cat((boxes, (places % classes)[..., None].to(x.dtype), scores[..., None]), 2)
