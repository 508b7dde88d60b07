"""Goes from a model's name to its vectors, and shows what runs where."""

import sys
import tempfile
import time
from pathlib import Path

import tvm_int8cuda
from tvm_int8cuda.driver.report_text import summary
from tvm_int8cuda.support.gpu import devices

NAME = "Xenova/all-MiniLM-L6-v2"  # it comes with an ONNX file, so the demo needs no PyTorch
QUESTION = "When does the boat go?"
SENTENCES = [
    "The ferry leaves the harbour every morning at seven.",
    "A ship sets off from the port early each day.",
    "Knead the dough until it is smooth, then let it rise.",
    "Eight-bit weights make a model four times smaller.",
]


def show_kernels(model: tvm_int8cuda.TextModel) -> None:
    """A saved model holds a standard ONNX file, which the rest of the plugin takes."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        file, shapes = Path(folder, "model.onnx"), {"input_ids": (32, 128)}
        if devices():
            report = tvm_int8cuda.inspect(file, max_shapes=shapes)
        else:
            print("\nNo GPU here, so that was the NumPy reference. Compiling for sm_90:")
            report = tvm_int8cuda.compile(file, max_shapes=shapes, arch="sm_90").inspect()
    print(summary(report))


def show_speed(model: tvm_int8cuda.TextModel) -> None:
    texts = SENTENCES * 10_000
    model.warm_up()
    start = time.perf_counter()
    model.encode(texts)
    rate = len(texts) / (time.perf_counter() - start)
    print(f"\n{rate:,.0f} texts a second on {devices()[0].name}, from strings to vectors")


def main() -> None:
    model = tvm_int8cuda.TextModel(NAME, device="cuda" if devices() else "cpu")
    (scores,) = model.similarity(model.encode(QUESTION), model.encode(SENTENCES))
    print(f"\n{QUESTION}")
    for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
        print(f"{score:6.2f}  {sentence}")
    if devices():
        show_speed(model)
    show_kernels(model)


if __name__ == "__main__":
    try:
        main()
    except tvm_int8cuda.Int8CudaError as error:
        sys.exit(f"error: {error}")
