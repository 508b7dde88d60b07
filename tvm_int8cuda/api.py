"""The public functions that need a compiler. docs/python.md describes them."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from .backends.registry import parse_backends
from .codegen.plan import Options, make_plan, read_graph
from .codegen.targets import backends_of, gpu_of, make_target
from .driver.compile import compile_plan, registered_tvm, report_on
from .importer.loading import Source
from .importer.outputs import OutputNames
from .importer.shapes import Shapes
from .runtime.model import Model
from .runtime.report import Report
from .strategy.selection import Strategy
from .support.arguments import checked
from .support.errors import Int8CudaError
from .support.files import PathLike
from .support.gpu import choose_gpu, choose_gpus
from .support.npz import Samples
from .support.tvm_version import is_relay_generation

Backends = str | Sequence[str] | None


@checked
def quantize(
    model: Source | Any,
    samples: Samples | Any = None,
    *,
    text: PathLike | None = None,
    pairs: PathLike | None = None,
    tokenizer: PathLike | None = None,
    scales: str | None = None,
    min_cosine: float | None = None,
    exclude: str | None = None,
) -> onnx.ModelProto:
    """A standard int8 model for a float one. Its `doc_string` says what was done and measured.

    The model may be a `torch.nn.Module`, whose samples are what its `forward` takes.
    """
    from .hub.modules import export_module, is_module
    from .quantizer import quantize_model

    if is_module(model):
        model, samples = export_module(model, samples)
    return quantize_model(
        model, samples, text, tokenizer, scales, min_cosine, pairs=pairs, exclude=exclude
    )[0]


@checked
def compile(
    model: Source,
    shapes: Shapes = None,
    *,
    max_shapes: Shapes = None,
    arch: str | Sequence[str] | None = None,
    backends: Backends = None,
    records: PathLike | None = None,
    float: str = "fp16",
    dump: PathLike | None = None,
    only_outputs: OutputNames = None,
    padding: str = "auto",
) -> Model:
    """Compiles an int8 ONNX model for `arch`, or for this machine's GPU."""
    options = Options(shapes, max_shapes, backends, records, float, dump, only_outputs, padding)
    return compile_plan(*(make_plan(model, gpu, options) for gpu in choose_gpus(arch)))


@checked
def inspect(
    model: Source,
    shapes: Shapes = None,
    *,
    max_shapes: Shapes = None,
    arch: str | Sequence[str] | None = None,
    backends: Backends = None,
    records: PathLike | None = None,
    float: str = "fp16",
    dump: PathLike | None = None,
    only_outputs: OutputNames = None,
    padding: str = "auto",
) -> Report:
    """What `compile` would run where, and why. It builds nothing, and needs no GPU."""
    options = Options(shapes, max_shapes, backends, records, float, dump, only_outputs, padding)
    gpus = choose_gpus(arch, or_default=True)
    return report_on(*(make_plan(model, gpu, options) for gpu in gpus))


@checked
def tune(
    model: Source,
    records: PathLike,
    shapes: Shapes = None,
    *,
    max_shapes: Shapes = None,
    backends: Backends = None,
    float: str = "fp16",
    budget: float = 90,
    rpc: str | None = None,
    rpc_key: str | None = None,
    only_outputs: OutputNames = None,
) -> dict[str, Any]:
    """Measures a model's problems for about `budget` seconds, and appends to the file `records`."""
    from .tuning.tuner import tune_model

    options = Options(shapes, max_shapes, backends, records, float, only_outputs=only_outputs)
    return tune_model(model, options, budget, rpc, rpc_key)


@checked
def target(arch: str | None = None, *, backends: Backends = None) -> Any:
    """A target with the key "int8cuda", for `arch` ("sm_90", "vulkan") or for this machine's GPU."""
    registered_tvm()
    return make_target(choose_gpu(arch), parse_backends(backends) if backends else ())


@checked
def partition_for_int8cuda(
    mod: Any,
    target: Any = None,
    *,
    params: Mapping[str, Any] | None = None,
    backends: Backends = None,
    records: PathLike | None = None,
    float: str = "fp16",
) -> Any:
    """Moves a Relax or Relay module's int8 work into functions for our code generator.

    `params` are the weights of `main`, by name. They may stand in the target's place.
    """
    registered_tvm()
    if isinstance(target, Mapping) and all(hasattr(each, "shape") for each in target.values()):
        if params is not None:
            raise Int8CudaError("the weights were given twice. Pass the target in second place.")
        target, params = None, target
    strategy = Strategy(gpu_of(target), backends or backends_of(target), records)
    if is_relay_generation():
        from .codegen.relay.partition import bound, partition
    else:
        from .codegen.relax.partition import bound, partition
    return partition(bound(mod, params) if params else mod, strategy, float)


@checked
def relay_from_onnx(model: Source, shapes: Shapes = None) -> Any:
    """For TVM 0.19: an int8 ONNX model as a Relay module, with its weights bound."""
    if not is_relay_generation():
        raise Int8CudaError(
            "this TVM has no Relay, which ended with 0.19. Use tvm_int8cuda.compile."
        )
    registered_tvm()
    from .codegen.relay.emit import to_module

    return to_module(read_graph(model, shapes))


@checked
def tuning_space(m: int, n: int, k: int, *, batch: int = 1, arch: str | None = None) -> Any:
    """The tensorcore schedule of an int8 GEMM, as arguments for MetaSchedule's `tune_tir`."""
    if is_relay_generation():
        raise Int8CudaError(
            "this is for TVM 0.27. Under 0.19, use autotvm.task.extract_from_program."
        )
    registered_tvm()
    from .tuning.search_space import search_space

    return search_space(m, n, k, batch, choose_gpu(arch))
