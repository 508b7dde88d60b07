import numpy as np
import pytest
import torch
import transformers as tf
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from python_tests.text import tiny
from tvm_int8cuda import InferenceSession, Int8CudaError, quantize


def check(int8, module, **inputs):
    have = InferenceSession(int8, device="cpu").run(None, {k: x.numpy() for k, x in inputs.items()})
    want = module.eval()(**inputs)
    want = (want if torch.is_tensor(want) else want[0]).detach().numpy()
    assert have[0].shape == want.shape
    assert np.abs(have[0] - want).max() < 0.05 * np.abs(want).max()


@pytest.mark.parametrize("form", ["tensor", "list", "loader", "file"])
def test_a_network_with_samples_in_each_form(form, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1))
    x = torch.rand(32, 3, 8, 8)
    np.savez(tmp_path / "in.npz", input=x.numpy())
    loader = DataLoader(TensorDataset(x, torch.zeros(32)), batch_size=5)
    forms = {"tensor": x, "list": list(x.split(1)), "loader": loader, "file": tmp_path / "in.npz"}
    int8 = quantize(module, forms[form])
    assert module.training and module[1].num_batches_tracked == 0
    check(int8, module, input=torch.rand(7, 3, 8, 8))


def test_a_transformer_takes_other_lengths_than_its_samples():
    torch.manual_seed(0)
    module = tf.BertModel(tf.BertConfig(**tiny.SIZES))

    def tokens(*shape):
        ids = torch.randint(5, 60, shape)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    int8 = quantize(module, tokens(32, 12))
    padded = tokens(3, 20)
    padded["attention_mask"][1, 4:] = 0
    check(int8, module, **padded)


def test_a_trace_that_holds_for_one_sample_only_is_refused():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (1 if x.shape[1] < 5 else -1)

    with pytest.raises(Int8CudaError, match="is not PyTorch's"):
        quantize(Branching(16, 16), [torch.rand(2, 3, 16), torch.rand(2, 9, 16)])


@pytest.mark.parametrize(
    ("samples", "message"),
    [(None, "needs samples"), (["a"], "holds a str"), (torch.rand(4, 5), "cannot run the model")],
)
def test_bad_samples(samples, message):
    with pytest.raises(Int8CudaError, match=message):
        quantize(nn.Linear(16, 16), samples)
