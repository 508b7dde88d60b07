"""Compiles the public int8 MiniLM, and embeds a few sentences with it."""

import sys
import time

import onnx

import tvm_int8cuda
from models import minilm
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.report_text import summary
from tvm_int8cuda.driver.verify import run_onnxruntime
from tvm_int8cuda.runtime.benchmark import latency
from tvm_int8cuda.support.gpu import choose_gpu, devices

SENTENCES = (
    "The ferry leaves the harbour every morning at seven.",
    "A boat sets off from the port early each day.",
    "Knead the dough until it is smooth, then let it rise.",
    "Eight-bit weights make a model four times smaller.",
)


def main() -> None:
    path, tokenizer = minilm.fetch()
    inputs = minilm.tokenize(tokenizer, SENTENCES)
    shapes, gpu = (
        {name: array.shape for name, array in inputs.items()},
        choose_gpu(None, or_default=True),
    )
    print(f"compiling {minilm.REPOSITORY} for {gpu.name}")
    model = tvm_int8cuda.compile(path, shapes, arch=gpu.name)
    print(summary(model.inspect()))

    if devices():
        hidden = model(inputs)["last_hidden_state"]
        timing = f"{latency(model, inputs) * 1e6:.0f} us on {devices()[0].name}"
    else:
        print("no GPU here: the compiled model cannot run, so its NumPy reference runs instead")
        plan, start = make_plan(path, gpu, Options(shapes)), time.perf_counter()
        hidden = plan.run_reference(inputs)["last_hidden_state"]
        timing = f"{(time.perf_counter() - start) * 1e3:.0f} ms for the reference on the CPU"
    theirs = run_onnxruntime(onnx.load(path), inputs, set())["last_hidden_state"]
    ours, expected = (minilm.pooled(each, inputs["attention_mask"]) for each in (hidden, theirs))
    print("\ncosine to onnxruntime  to the first sentence")
    for sentence, mine, other in zip(SENTENCES, ours, expected, strict=True):
        print(f"{mine @ other:21.4f}  {mine @ ours[0]:21.2f}  {sentence}")
    print(f"\nlatency at {hidden.shape[0]} x {hidden.shape[1]}: {timing}")


if __name__ == "__main__":
    try:
        main()
    except tvm_int8cuda.Int8CudaError as error:
        sys.exit(f"error: {error}")
