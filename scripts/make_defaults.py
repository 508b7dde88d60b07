"""Measures the tuning records that ship with the package, on this machine's GPU.

    python -m scripts.make_defaults MODELS OUT.jsonl

MODELS holds an ONNX file for each name in SHAPES; see models/.
Copy the result to tvm_int8cuda/strategy/defaults/ARCH.jsonl.
"""

import argparse
from pathlib import Path

import tvm_int8cuda
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.strategy.records import Records, read
from tvm_int8cuda.support.files import atomic_path
from tvm_int8cuda.support.gpu import choose_gpu

SHAPES = {
    "bert-random.qdq": ("1x128", "8x128", "32x128", "128x128", "1x384", "8x384", "32x384"),
    "bert-random.dynamic": ("1x128", "32x128"),
    "minilm": ("1x128", "32x128"),
    "resnet50-random.qdq-all": ("1x3x224x224", "32x3x224x224"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--budget", type=float, default=30, help="seconds for each shape")
    args = parser.parse_args()
    gpu, everything, problems = choose_gpu(None), args.out.with_suffix(".all.jsonl"), []
    for name, sizes in SHAPES.items():
        first_input = "pixel_values" if "resnet" in name else "input_ids"
        for shapes in (f"{first_input}:{size}" for size in sizes):
            model = args.models / f"{name}.onnx"
            tvm_int8cuda.tune(model, everything, shapes, backends="cutlass", budget=args.budget)
            problems += [c.problem for c in make_plan(model, gpu, Options(shapes)).choices]
    records = Records(read(everything), gpu.name)
    winners = (best for problem in dict.fromkeys(problems) for best in records.ranked(problem)[:1])
    with atomic_path(args.out) as temporary:
        temporary.write_text("".join(record.line() for record in winners))


if __name__ == "__main__":
    main()
