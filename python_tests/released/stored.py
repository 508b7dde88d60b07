"""What users stored with a release opens in every later one. Never make these files again.

d8dc721 wrote the files named *_format_1, and the AutoTVM log. afaecb5 wrote the quantized ONNX files,
and compiled the encoder under each generation of TVM. In the compiled files, only the names of the
build's folders were changed, and the checksum with them. Each npz has inputs and their `expected` output.
"""

import lzma
from pathlib import Path

import numpy as np

import tvm_int8cuda
from tvm_int8cuda.driver.verify import cosine

FOLDER = Path(__file__).parent


def load(name, scratch):
    path = scratch / "m.so"
    path.write_bytes(lzma.decompress((FOLDER / f"{name}.so.xz").read_bytes()))
    return tvm_int8cuda.load(path)


def agreement(run, samples):
    """The cosine of what `run` gives to the stored output, at the real tokens."""
    inputs = dict(np.load(FOLDER / f"{samples}.npz"))
    expected = inputs.pop("expected")
    (got,) = run(inputs)
    real = inputs["attention_mask"] > 0 if samples == "quantized_encoder" else ...
    return cosine(got[real], expected[real])


def check_runs(model, samples):
    for _ in range(6):  # past the call at which a shape gets its own CUDA graph
        assert agreement(lambda inputs: model(inputs).values(), samples) > 0.999
