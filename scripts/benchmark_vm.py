"""Times one compiled file through `load` and through TVM's own VM, with calls back to back.

    python -m scripts.benchmark_vm MODEL.so

Needs PyTorch with CUDA. A free size takes its limit.
"""

import argparse
from pathlib import Path

import torch
import tvm
from tvm.runtime.vm import VirtualMachine

import tvm_int8cuda
from scripts.peers import back_to_back


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    path = parser.parse_args().model.absolute()
    model = tvm_int8cuda.load(path)
    arrays = model._signature.sample()
    tensors = {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}
    in_vm = VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cuda())["main"]
    arguments = [tvm.runtime.tensor(array, tvm.cuda()) for array in arrays.values()]
    ours, theirs = back_to_back(lambda: model(tensors)), back_to_back(lambda: in_vm(*arguments))
    print(f"{torch.cuda.get_device_name()}: load {ours:.0f} us, TVM's VM {theirs:.0f} us")


if __name__ == "__main__":
    main()
