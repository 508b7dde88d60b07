import numpy as np
import pytest
from tokenizers import Tokenizer as Plain
from tokenizers import models, pre_tokenizers, processors

from tvm_int8cuda.text import batching
from tvm_int8cuda.text.tokens import Tokenizer


@pytest.mark.parametrize("most", [5, 77, 512, 514, 8192, 131072])
def test_batches_hold_each_row_once_and_keep_their_limits(most):
    rng, limits = np.random.default_rng(most), batching.limits_for(most)
    for budget, most_texts in [(2048, None), (32768, None), (32768, 7)]:
        lengths = np.append(np.rint(most ** rng.random(500)).astype(int), [0, most])
        found = list(batching.batches(lengths, limits, budget, most_texts))
        assert sorted(np.concatenate([rows for rows, *_ in found])) == list(range(len(lengths)))
        for rows, width, fitting in found:
            assert max(lengths[rows].max(), 1) <= width <= fitting.length
            assert len(rows) <= min(fitting.texts, most_texts or fitting.texts)
            assert len(rows) == 1 or len(rows) * width <= budget


@pytest.mark.parametrize("count", [0, 1, 256, 257, 9001, 100_000])
@pytest.mark.parametrize(
    ("item", "most"), [("a", 1024), (("a", "b" * 40000), 32)], ids=["short", "long"]
)
def test_windows_are_small_and_cover_the_texts(count, item, most):
    parts = [range(count)[window] for window in batching.windows([item] * count)]
    assert [x for part in parts for x in part] == list(range(count))
    assert all(0 < len(part) <= most for part in parts)


@pytest.mark.parametrize("direction", ["left", "right"])
def test_reading_part_of_a_long_text_gives_the_whole_text_s_tokens(direction):
    pieces = ["?", "<", ">", "a", "b", "##a", "##b", "ab", "##ab", "abab"]
    plain = Plain(models.WordPiece({x: i for i, x in enumerate(pieces)}, unk_token="?"))
    plain.pre_tokenizer = pre_tokenizers.Whitespace()
    plain.post_processor = processors.BertProcessing((">", 2), ("<", 1))
    ours = Tokenizer(plain.to_str(), 21, 0, direction == "left", True)
    plain.enable_truncation(21, direction=direction)
    rng = np.random.default_rng(0)
    texts = [
        "".join(
            "".join(rng.choice(["a", "b"], rng.choice([1, 4, 150]))) + " " * rng.integers(1, gap)
            for _ in range(rng.integers(1, 40))
        )
        for gap in rng.choice([2, 40, 900], 200)
    ]
    for items in (texts, list(zip(texts, texts[::-1], strict=True))):
        tokens, want = ours(items), plain.encode_batch(items)
        assert [x.ids for x in tokens.encodings] == [x.ids for x in want]
        assert tokens.cut.tolist() == [bool(x.overflowing) for x in want]
