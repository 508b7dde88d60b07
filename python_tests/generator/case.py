"""One drawn graph, with the options that it is compiled with, its inputs and its right outputs."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from python_tests.generator import tolerances
from python_tests.generator.drawing import Drawing

SMALL, USUAL, LARGE = ({"batch": n, "length": t} for n, t in ((1, 1), (3, 19), (4, 260)))
TWO = {"batch": 2, "length": 2}


@dataclass(frozen=True, eq=False)
class Mode:
    """With one entry in `sizes` the shapes are fixed. With more they are free, up to the last."""

    float: str
    sizes: tuple[dict, ...]

    def options(self, model):
        shapes = (value.type.tensor_type.shape for value in model.graph.input)
        free = {dim.dim_param for shape in shapes for dim in shape.dim} - {""}
        largest = {name: self.sizes[-1][name.split("/")[0]] for name in sorted(free)}
        return {"float": self.float, "max_shapes" if len(self.sizes) > 1 else "shapes": largest}


FIXED_FP32 = Mode("fp32", (USUAL,))
FREE_FP32 = Mode("fp32", (USUAL, SMALL, LARGE))
FREE_FP16 = Mode("fp16", (USUAL, SMALL, LARGE))
MODES = (
    Mode("fp16", (USUAL, SMALL, TWO, LARGE)),
    FIXED_FP32,
    FREE_FP32,
    Mode("fp16", (LARGE,)),
    FREE_FP16,
    Mode("fp16", (SMALL,)),
)


@dataclass(frozen=True)
class Case:
    seed: int
    kind: Callable
    mode: Mode = FIXED_FP32

    @functools.cached_property
    def _drawn(self):
        b = Drawing(self.seed)
        outputs = dict.fromkeys(b.choose(self.kind)(b))
        if b.is_one_layer:  # these keep their unread nodes and inputs, as real files have some
            model = b.model(*outputs)
        else:  # the extra output is there because a model with nothing quantized is refused
            model = _without_unread(b.model(*outputs, b.QuantizeLinear(b.normal(2), 0.1)))
        model.ir_version = 11
        return b, model

    @property
    def drawing(self):
        return self._drawn[0]

    @property
    def model(self):
        return self._drawn[1]

    @property
    def options(self):
        return self.mode.options(self.model)

    def __str__(self):
        return f"graph {self.seed} ({', '.join(self.drawing.choices)})"

    def feed(self, sizes, attempt=0):
        drawn = self.drawing.feed(sizes, [self.seed, attempt])
        return {value.name: drawn[value.name] for value in self.model.graph.input}

    @functools.cached_property
    def feeds(self):
        """For a test that needs only one set of inputs."""
        return self.feed(self.mode.sizes[0])

    @functools.cached_property
    def _session(self):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.add_session_config_entry("session.x64quantprecision", "1")
        return onnxruntime.InferenceSession(
            _with_exact_products(self.model).SerializeToString(), options
        )

    @functools.cached_property
    def _reference(self):
        return ReferenceEvaluator(_with_exact_products(self.model))

    def _run(self, feeds):
        # onnxruntime's integer convolutions saturate on some CPUs. The reference is exact, and is
        # quick enough for one layer.
        if not self.drawing.is_one_layer:
            # It also lacks some types and shapes, and its exceptions share no other base.
            with contextlib.suppress(Exception):
                return self._session.run(None, feeds)
        with np.errstate(all="ignore"):
            return self._reference.run(None, feeds)

    def expected(self, feeds):
        names = (value.name for value in self.model.graph.output)
        return dict(zip(names, map(np.asarray, self._run(feeds)), strict=True))

    def error(self, feeds, outputs):
        """As a share of the noise that is allowed. It raises for what noise cannot explain."""
        b, errors = self.drawing, [0.0]
        for name, want in self.expected(feeds).items():
            have = outputs[name]
            assert (have.shape, have.dtype) == (want.shape, want.dtype), (
                f"{have.dtype}{have.shape} for {want.dtype}{want.shape}"
            )
            if b.is_exact or (b.is_one_layer and want.dtype == "int32"):
                tolerances.assert_exact(have, want)
            elif b.is_one_layer and self.mode.float == "fp32":
                tolerances.assert_within_a_step(have, want)
            elif want.size:
                noise = tolerances.noise(self.model, self.mode.float, b.computes_in_fp16)
                errors.append(tolerances.relative_error(have, want) / noise)
        return max(errors)

    def check(self, outputs):
        """The outputs are those for `feeds`."""
        assert self.error(self.feeds, outputs) <= 1, str(self)


def _without_unread(model):
    """Drawing leaves behind the options that it did not pick."""
    graph, needed = model.graph, {value.name for value in model.graph.output}
    for node in reversed(list(graph.node)):
        if needed.isdisjoint(node.output):
            graph.node.remove(node)
        else:
            needed.update(node.input)
    for field in (graph.input, graph.initializer):
        for unread in [value for value in field if value.name not in needed]:
            field.remove(unread)
    return model


def _with_exact_products(model):
    """MatMulInteger in float64: on AVX2 onnxruntime's saturates, and it takes few zero points."""
    exact = onnx.ModelProto()
    exact.CopyFrom(model)
    del exact.graph.node[:]

    def add(op, inputs, output=None, **attributes):
        output = output or f"exact{len(exact.graph.node)}"
        exact.graph.node.append(onnx.helper.make_node(op, inputs, [output], **attributes))
        return output

    for node in model.graph.node:
        if node.op_type != "MatMulInteger":
            exact.graph.node.append(node)
            continue
        wide = [add("Cast", [name], to=onnx.TensorProto.DOUBLE) for name in node.input]
        centred = [add("Sub", wide[i::2]) if wide[i + 2 :] else wide[i] for i in (0, 1)]
        add("Cast", [add("MatMul", centred)], node.output[0], to=onnx.TensorProto.INT32)
    return exact
