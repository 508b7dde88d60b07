"""Seeded graphs of every kind that has gone wrong, to be run at several sizes against onnxruntime.

scripts/generated_graphs.py runs thousands, and compiles many side by side in one model.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import compose
from onnx.reference import ReferenceEvaluator

from python_tests.generator.drawing import Drawing
from python_tests.generator.encoders import attention, encoder
from python_tests.generator.images import image
from python_tests.generator.operators import operator
from python_tests.generator.tokens import blocks, lengths

KINDS = (
    blocks,
    operator,
    lengths,
    image,
    attention,
    operator,
    blocks,
    image,
    lengths,
    encoder,
    operator,
)
SMALL, USUAL, LARGE = ({"batch": n, "length": t} for n, t in ((1, 1), (3, 19), (4, 260)))
# (--float, the sizes that it runs at). One size is fixed, and several are free.
MODES = (
    ("fp16", (USUAL, SMALL, {"batch": 2, "length": 2}, LARGE)),
    ("fp32", (USUAL,)),
    ("fp32", (USUAL, SMALL, LARGE)),
    ("fp16", (LARGE,)),
    ("fp16", (USUAL, SMALL, LARGE)),
    ("fp16", (SMALL,)),
)
ATTEMPTS = 4


@dataclass(frozen=True)
class Case:
    seed: int
    kind: Callable | None = None  # otherwise the seed picks one

    @functools.cached_property
    def _drawn(self):
        b = Drawing(self.seed)
        kind = b.choose(self.kind or KINDS[self.seed % len(KINDS)])
        # A model in which nothing is quantized is refused.
        model = b.model(*dict.fromkeys(kind(b)), b.QuantizeLinear(b.normal(2), 0.1))
        model.ir_version = 11
        return b, _without_unread(model)

    @property
    def model(self):
        return self._drawn[1]

    @property
    def mode(self):
        return MODES[self.seed % len(MODES)]

    def __str__(self):
        return f"graph {self.seed} ({', '.join(self._drawn[0].steps)})"

    def feed(self, sizes, attempt=0):
        drawn = self._drawn[0].feed(sizes, [self.seed, attempt])
        return {value.name: drawn[value.name] for value in self.model.graph.input}

    @functools.cached_property
    def _session(self):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.add_session_config_entry("session.x64quantprecision", "1")
        return onnxruntime.InferenceSession(
            _with_exact_products(self.model).SerializeToString(), options
        )

    def expected(self, feeds):
        """onnxruntime's outputs; onnx.reference's where that lacks a type or a shape."""
        try:
            values = self._session.run(None, feeds)
        except Exception:  # its exceptions share no other base
            with np.errstate(all="ignore"):
                values = ReferenceEvaluator(_with_exact_products(self.model)).run(None, feeds)
        return {
            out.name: np.asarray(v) for out, v in zip(self.model.graph.output, values, strict=True)
        }

    @property
    def _noise(self):
        """fp16 flips steps at every quantizer, so it is the cases in fp32 that find small faults."""
        quantizers = sum(node.op_type.endswith("QuantizeLinear") for node in self.model.graph.node)
        in_halves = max(0.015, 0.008 * quantizers**0.5)
        if self._drawn[0].is_coarse:
            return 2 * in_halves
        return in_halves if self.mode[0] == "fp16" else 0.002

    def error(self, feeds, outputs):
        """As a share of what is allowed where no rounding step flips."""
        b, errors = self._drawn[0], [0.0]
        for name, want in self.expected(feeds).items():
            have = outputs[name]
            assert (have.shape, have.dtype) == (want.shape, want.dtype), (
                f"{have.dtype}{have.shape} for {want.dtype}{want.shape}"
            )
            if b.is_exact:
                allowed = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-6}.get(
                    want.dtype.name, 0
                )
                np.testing.assert_allclose(have * 1, want * 1, allowed, allowed)
            elif want.size:
                errors.append(_relative_error(have, want) / self._noise)
        return max(errors)


def _relative_error(have, want):
    is_bytes, defined = want.dtype.kind != "f", np.isfinite(want)
    x, y = (each[defined].astype("float64") for each in (have, want))
    assert np.isfinite(x).all(), "a result is not finite"
    size = 25 * y.size**0.5 if is_bytes else max(np.linalg.norm(y), 0.01 * y.size**0.5)
    return np.linalg.norm(x - y) / (size or 1)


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


def side_by_side(cases):
    """One model that holds them all, and its options. They must have one mode."""
    ((floats, sizes),) = {str(case.mode): case.mode for case in cases}.values()
    merged = onnx.ModelProto()
    for case in cases:
        merged.graph.MergeFrom(compose.add_prefix_graph(case.model.graph, f"{case.seed}/"))
    merged.opset_import.extend(cases[0].model.opset_import)
    merged.ir_version = cases[0].model.ir_version
    free = {d.dim_param for v in merged.graph.input for d in v.type.tensor_type.shape.dim} - {""}
    given = {name: sizes[-1][name.split("/")[0]] for name in sorted(free)}
    return merged, {"float": floats, "max_shapes" if len(sizes) > 1 else "shapes": given}


def faults(cases, run):
    """What is wrong, by case, with a function that runs them `side_by_side`.

    One flipped rounding step can move a whole result. So a case may be somewhat off on some inputs,
    if it is close on others of the same size.
    """
    found = {}
    for sizes in cases[0].mode[1]:
        open_ = {case: [] for case in cases if case not in found}
        for attempt in range(ATTEMPTS):
            feeds = {case: case.feed(sizes, attempt) for case in cases}
            outputs = run({f"{c.seed}/{n}": x for c in cases for n, x in feeds[c].items()})
            for case, errors in list(open_.items()):
                own = {v.name: outputs[f"{case.seed}/{v.name}"] for v in case.model.graph.output}
                try:
                    errors.append(round(float(case.error(feeds[case], own)), 2))
                    if errors[-1] <= 1:
                        del open_[case]
                    assert errors[-1] < 20 and (errors[-1] <= 1 or len(errors) < ATTEMPTS), (
                        f"off by {errors}"
                    )
                except AssertionError as error:
                    found[case] = f"{case} at {sizes}: {' '.join(str(error).split())[:300]}"
                    open_.pop(case, None)
            if not open_:
                break
    return list(found.values())
