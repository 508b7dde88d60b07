"""Measures the tuning records that ship with the package, on this machine's GPU.

    python -m scripts.make_defaults MODELS OUT.jsonl

MODELS is a folder with bert-random.qdq.onnx, bert-random.dynamic.onnx and minilm.onnx; see models/.
Copy the result to tvm_int8cuda/tuning/defaults/ARCH.jsonl.
"""

import argparse
import dataclasses
import math
from pathlib import Path

from tvm_int8cuda.files import atomic_path
from tvm_int8cuda.gpu import Gpu, require_device
from tvm_int8cuda.plan import Options, make_plan
from tvm_int8cuda.tuning.tuner import Session, Task, tasks_of
from tvm_int8cuda.tuning.worker import Worker

SHAPES = {
    "bert-random.qdq": ("1x128", "8x128", "32x128", "128x128", "1x384", "8x384", "32x384"),
    "bert-random.dynamic": ("1x128", "32x128"),
    "minilm": ("1x128", "32x128"),
}


def all_tasks(models: Path, gpu: Gpu) -> list[Task]:
    tasks = {}
    for name, shapes in SHAPES.items():
        for shape in shapes:
            options = Options(f"input_ids:{shape}", backends="cutlass")
            for task in tasks_of(make_plan(models / f"{name}.onnx", gpu, options)):
                # The estimate is good for large problems, and those are slow to check.
                guesses = 4 if task.default.problem.traffic > 2e7 else 9
                if task.count > 1 and len(task.rounds) > 1:
                    tasks[task.default] = dataclasses.replace(task, rounds=task.rounds[:guesses])
    return list(tasks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    device = require_device("Measuring needs one.")
    tasks = all_tasks(args.models, device.gpu)
    session = Session(args.out.with_suffix(".all.jsonl"), device, [Worker()], remote=False)
    session.run(tasks, deadline=math.inf)
    with atomic_path(args.out) as temporary:
        temporary.write_text(
            "".join(session.records.ranked(t.default.problem)[0].line() for t in tasks)
        )
    print(dict(session.outcomes))


if __name__ == "__main__":
    main()
