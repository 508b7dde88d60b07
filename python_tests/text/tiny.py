"""Tiny models with seeded weights, saved as transformers and sentence-transformers save them.

PyTorch is imported late, as every worker of a GPU run imports the tests that use this file.
"""

import json
import string

import numpy as np

WIDTH = 64
PIECES = [*string.ascii_lowercase, *string.digits]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *PIECES, *(f"##{x}" for x in PIECES)]
SIZES = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": WIDTH,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.08,
}


def sentences(count, seed=0, most_words=9):
    rng = np.random.default_rng(seed)
    return [
        " ".join("".join(rng.choice(PIECES, 3)) for _ in range(rng.integers(1, most_words)))
        for _ in range(count)
    ]


TEXTS = [*sentences(20), "", "  Upper Case,\r\nand é ", "too long " * 200]


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(contents))


def transformer(folder, kind="BertModel", tokenizer=None, **config):
    import torch
    import transformers as tf

    torch.manual_seed(0)
    cls = getattr(tf, kind)
    cls(cls.config_class(**SIZES | config)).save_pretrained(folder)
    vocabulary = {piece: i for i, piece in enumerate(VOCABULARY)}
    tf.BertTokenizer(vocab=vocabulary, **tokenizer or {}).save_pretrained(folder)
    return folder


def older_layout(folder, *modules, part="", overall=None, **settings):
    """Each module is its type's name, its config, and perhaps its weights."""
    transformer(folder / part, tokenizer=settings.pop("tokenizer", None))
    write(folder / part / "sentence_bert_config.json", {"max_seq_length": 48} | settings)
    entries = [("Transformer", part)]
    for number, (kind, config, *weights) in enumerate(modules, 1):
        entries.append((kind, path := f"{number}_{kind}"))
        write(folder / path / "config.json", config)
        if weights:
            import torch

            torch.save(weights[0], folder / path / "pytorch_model.bin")
    listed = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(entries)
    ]
    write(folder / "modules.json", listed)
    if overall:
        write(folder / "config_sentence_transformers.json", overall)
    return folder


def pooling(*modes, **others):
    flags = {f"pooling_mode_{mode}": True for mode in modes}
    return "Pooling", {
        "word_embedding_dimension": WIDTH,
        "pooling_mode_mean_tokens": False,
    } | flags | others


def peer(folder, kind="SentenceTransformer"):
    import sentence_transformers

    return getattr(sentence_transformers, kind)(str(folder), device="cpu")


def centred_cosine(have, want):
    have, want = have - want.mean(0), want - want.mean(0)
    return np.sum(have * want, 1) / np.linalg.norm(have, axis=1) / np.linalg.norm(want, axis=1)
