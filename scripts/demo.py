"""Embeds a few sentences with the public int8 MiniLM, and then with one that it quantizes itself."""

import sys
import time

import numpy as np
import onnx

import tvm_int8cuda
from models import minilm
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.report_text import summary
from tvm_int8cuda.driver.verify import run_onnxruntime
from tvm_int8cuda.problems import Arrays
from tvm_int8cuda.runtime.benchmark import latency
from tvm_int8cuda.support.gpu import choose_gpu, devices

SENTENCES = (
    "The ferry leaves the harbour every morning at seven.",
    "A boat sets off from the port early each day.",
    "Knead the dough until it is smooth, then let it rise.",
    "Eight-bit weights make a model four times smaller.",
)


def embedded(int8: onnx.ModelProto, inputs: Arrays) -> np.ndarray:
    """Compiles the model, and runs it."""
    shapes = {name: array.shape for name, array in inputs.items()}
    gpu = choose_gpu(None, or_default=True)
    model = tvm_int8cuda.compile(int8, shapes, arch=gpu.name)
    print(summary(model.inspect()))
    if devices():
        hidden = model(inputs)["last_hidden_state"]
        timing = f"{latency(model, inputs) * 1e6:.0f} us on {devices()[0].name}"
    else:
        print("no GPU here: the compiled model cannot run, so its NumPy reference runs instead")
        plan, start = make_plan(int8, gpu, Options(shapes)), time.perf_counter()
        hidden = plan.run_reference(inputs)["last_hidden_state"]
        timing = f"{(time.perf_counter() - start) * 1e3:.0f} ms for the reference on the CPU"
    print(f"latency at {hidden.shape[0]} x {hidden.shape[1]}: {timing}")
    return minilm.pooled(hidden, inputs["attention_mask"])


def in_onnxruntime(model: onnx.ModelProto, inputs: Arrays) -> np.ndarray:
    hidden = run_onnxruntime(model, inputs, set())["last_hidden_state"]
    return minilm.pooled(hidden, inputs["attention_mask"])


def show(columns: dict[str, np.ndarray]) -> None:
    print("\n" + "  ".join(columns))
    for row, sentence in enumerate(SENTENCES):
        cells = (f"{values[row]:{len(title)}.4f}" for title, values in columns.items())
        print(*cells, sentence, sep="  ")


def main() -> None:
    path, tokenizer = minilm.fetch()
    inputs, int8 = minilm.tokenize(tokenizer, SENTENCES), onnx.load(path)
    print(f"1. compiling the int8 file of {minilm.REPOSITORY}")
    public = embedded(int8, inputs)
    agreement = np.sum(public * in_onnxruntime(int8, inputs), 1)
    show({"cosine to onnxruntime": agreement, "to the first sentence": public @ public[0]})

    print("\n2. quantizing its float file, with no samples, and compiling that")
    floats = onnx.load(minilm.fetch("model.onnx")[0])
    ours, exact = embedded(tvm_int8cuda.quantize(floats), inputs), in_onnxruntime(floats, inputs)
    show(
        {"cosine to float": np.sum(ours * exact, 1), "the public file's": np.sum(public * exact, 1)}
    )


if __name__ == "__main__":
    try:
        main()
    except tvm_int8cuda.Int8CudaError as error:
        sys.exit(f"error: {error}")
