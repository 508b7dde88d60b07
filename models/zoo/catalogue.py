"""The zoo's models by name, and inputs for them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers as tf
from torch import Tensor, nn
from transformers import PreTrainedModel  # its lazy import would fail while a model is traced

from models.zoo.detectors import RtDetr, YoloWithSuppression
from models.zoo.networks import Nomic, UNet, Yolo, mobilenetv3
from models.zoo.readers import Crnn, Tagger

WORDS = 8000  # a smaller vocabulary makes smaller files, and is no faster
TEXT = ("input_ids", "attention_mask")
TYPED_TEXT, IMAGE = (*TEXT, "token_type_ids"), ("pixel_values",)


@dataclass(frozen=True)
class Entry:
    build: Callable[[int], nn.Module]  # takes a limit on the number of layers
    inputs: tuple[str, ...] = IMAGE
    shape: tuple[int, ...] = (3, 224, 224)  # of each input, less the batch
    pooling: str = ""  # "mean" or "last", then L2 normalization
    free_width: bool = False  # of an image


def _from_transformers(kind: str, **options: Any) -> nn.Module:
    """With the attention that from_pretrained would choose."""
    cls = getattr(tf, kind)
    attention = "sdpa" if cls._supports_sdpa else "eager"
    return cls(cls.config_class(attn_implementation=attention, **options))


def _text(
    kind: str,
    pooling: str = "",
    inputs: tuple[str, ...] = TEXT,
    length: int = 128,
    depth: str = "num_hidden_layers",
    **options: Any,
) -> Entry:
    def build(layers: int) -> nn.Module:
        return _from_transformers(kind, vocab_size=WORDS, **{depth: layers}, **options)

    return Entry(build, inputs, (length,), pooling)


def _vision(kind: str, **options: Any) -> Entry:
    return Entry(lambda layers: _from_transformers(kind, num_hidden_layers=layers, **options))


def _classifier(kind: str, depths: tuple[int, ...] = (), **options: Any) -> Entry:
    def build(layers: int) -> nn.Module:
        stages = {"depths": [min(depth, layers) for depth in depths]} if depths else {}
        model = f"{kind}ForImageClassification"
        return _from_transformers(model, num_labels=1000, **stages, **options)

    return Entry(build)


def _whisper(layers: int) -> nn.Module:
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = tf.WhisperConfig(encoder_layers=min(layers, 4), attn_implementation="sdpa")
    return WhisperEncoder(config)


def _sam(layers: int, side: int = 1024) -> nn.Module:
    """Two layers attend within windows, and each third, or else the last, over the whole image."""
    whole = list(range(2, layers, 3)) or [layers - 1]
    options = {"image_size": side, "global_attn_indexes": whole, "initializer_range": 0.02}
    return _from_transformers("SamVisionModel", num_hidden_layers=layers, **options)


_SMALL: dict[str, Any] = {"hidden_size": 384, "intermediate_size": 1536}
_IDS: dict[str, Any] = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "bert": _text("BertModel", "mean", TYPED_TEXT),
    "e5": _text("BertModel", "mean", TYPED_TEXT, **_SMALL),
    "reranker": _text("BertForSequenceClassification", "", TYPED_TEXT, num_labels=1, **_SMALL),
    "mpnet": _text("MPNetModel", "mean", max_position_embeddings=514),
    "xlmr": _text("XLMRobertaModel", "mean", max_position_embeddings=514, type_vocab_size=1),
    "modernbert": _text("ModernBertModel", "mean", cls_token_id=1, sep_token_id=2, **_IDS),
    "deberta": _text(
        "DebertaV2Model", hidden_size=768, num_attention_heads=12, intermediate_size=3072,
        relative_attention=True, position_buckets=256, norm_rel_ebd="layer_norm",
        share_att_key=True, pos_att_type=["p2c", "c2p"], position_biased_input=False,
    ),
    "nomic": Entry(lambda layers: Nomic(WORDS, layers), TEXT, (128,), "mean"),
    "t5": _text(
        "T5EncoderModel", depth="num_layers", d_model=768, d_ff=2048, num_heads=12,
        feed_forward_proj="gated-gelu", use_cache=False,
    ),
    "qwen3": _text(
        "Qwen3Model", "last", hidden_size=1024, intermediate_size=3072, num_attention_heads=16,
        num_key_value_heads=8, head_dim=128, use_cache=False,
    ),
    "gpt2": _text("GPT2LMHeadModel", depth="n_layer", use_cache=False, **_IDS),
    "clip-text": _text("CLIPTextModelWithProjection", length=77, **_IDS),
    "whisper": Entry(_whisper, ("input_features",), (80, 3000)),
    "wav2vec2": Entry(_vision("Wav2Vec2ForCTC").build, ("input_values",), (80000,)),
    "vit": _vision("ViTForImageClassification", num_labels=1000),
    "clip-vision": _vision("CLIPVisionModelWithProjection"),
    "dinov2": _vision(
        "Dinov2Model", hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14
    ),
    "sam": Entry(_sam, shape=(3, 1024, 1024)),
    "crnn": Entry(lambda _: Crnn(), shape=(1, 32, 256), free_width=True),
    "tagger": Entry(lambda layers: Tagger(_text("BertModel").build(layers)), TEXT, (128,)),
    "swin": _classifier("Swin", (2, 2, 6, 2)),
    "convnext": _classifier("ConvNext", (3, 3, 9, 3), layer_scale_init_value=0.5),
    "mobilenetv2": _classifier("MobileNetV2", tf_padding=False),
    "mobilenetv2-tfpad": _classifier("MobileNetV2", tf_padding=True),
    "mobilenetv3": Entry(lambda _: mobilenetv3()),
    "efficientnet": _classifier(
        "EfficientNet", width_coefficient=1.0, depth_coefficient=1.0, image_size=224, hidden_dim=1280
    ),
    "resnet18": _classifier(
        "ResNet", (2, 2, 2, 2), layer_type="basic", hidden_sizes=[64, 128, 256, 512]
    ),
    "yolo": Entry(lambda _: Yolo(), shape=(3, 640, 640)),
    "yolo-nms": Entry(lambda _: YoloWithSuppression(), shape=(3, 640, 640)),
    "rtdetr": Entry(RtDetr, shape=(3, 640, 640)),
    "unet": Entry(lambda _: UNet(bilinear=False), shape=(3, 256, 256)),
    "unet-bilinear": Entry(lambda _: UNet(bilinear=True), shape=(3, 256, 256)),
}  # fmt: skip


class _OneOutput(nn.Module):
    def __init__(self, model: nn.Module, entry: Entry) -> None:
        super().__init__()
        self.model, self.names, self.pooling = model, entry.inputs, entry.pooling

    def forward(self, *inputs: Tensor) -> Tensor:
        if isinstance(self.model, PreTrainedModel):
            x = self.model(**dict(zip(self.names, inputs, strict=True)))[0]
        else:
            x = self.model(*inputs)
        if self.pooling == "mean":  # as sentence-transformers does it
            mask = inputs[1].unsqueeze(-1).expand(x.size()).to(x.dtype)
            return nn.functional.normalize((x * mask).sum(1) / mask.sum(1).clamp(min=1e-9), dim=1)
        return nn.functional.normalize(x[:, -1], dim=1) if self.pooling == "last" else x


def sample(name: str, batch: int, seed: int = 0) -> dict[str, np.ndarray]:
    """Seed 0 gives full rows. Other seeds give padded ones, like real calibration data."""
    entry, rng = MODELS[name], np.random.default_rng(seed)
    shape = (batch, *entry.shape)
    if "input_ids" not in entry.inputs:
        return {entry.inputs[0]: rng.standard_normal(shape, "float32")}
    mask = np.ones(shape, "int64")
    for row in mask[1:] if seed else ():
        row[rng.integers(len(row) // 4 + 1, len(row)) :] = 0
    return dict(zip(entry.inputs, (rng.integers(5, WORDS, shape), mask, 0 * mask), strict=False))


@torch.no_grad()
def load(name: str, layers: int) -> nn.Module:
    """In fp32, with the same weights each time."""
    torch.manual_seed(0)
    model = _OneOutput(MODELS[name].build(layers), MODELS[name]).eval()
    # Trained models have no zero biases or unit gains, which exporters would fold or share.
    for key, weights in model.named_parameters():
        if weights.ndim == 1 or any(
            part in key for part in ("token", "bias_table", "rel_pos", "pos_embed")
        ):
            weights += 0.02 * torch.randn_like(weights)
    # With their true statistics, batch norms let activations neither die nor explode.
    norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]
    for norm in norms:
        norm.weight.uniform_(0.5, 1.0)
        norm.bias.uniform_(0.0, 1.0)
        norm.train().momentum = 1.0
    if norms:
        model(*map(torch.from_numpy, sample(name, 2, 99).values()))
    return model.eval()
