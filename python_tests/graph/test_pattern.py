from tvm_int8cuda.graph import ops
from tvm_int8cuda.graph.pattern import Op, matches, rule

X, Y = (ops.placeholder((2, 2), "float32") for _ in range(2))


def test_only_commutative_operators_match_in_either_order():
    assert list(matches(Op("multiply", "x", 2), ops.multiply(2, X))) == [{"x": X}]
    assert not list(matches(Op("divide", "x", 2), ops.divide(2, X)))
    assert not list(matches(Op("multiply", "x", 2), ops.multiply(3, X)))


def test_a_repeated_name_is_one_node():
    pattern = Op("subtract", "x", Op("negative", "x", named="inner"))
    negated = ops.elementwise("negative", X)
    assert list(matches(pattern, ops.subtract(X, negated))) == [{"x": X, "inner": negated}]
    assert not list(matches(pattern, ops.subtract(Y, negated)))


def test_attributes_must_be_equal():
    pattern = Op(("sum", "mean"), "x", axes=(1,))
    assert list(matches(pattern, ops.reduce("mean", X, [1]))) == [{"x": X}]
    assert not list(matches(pattern, ops.reduce("mean", X, [0])))


def test_a_rule_tries_each_match_until_its_check_passes():
    @rule(Op("add", "a", "b"))
    def added_to_y(node, a, b):
        return b if a is Y else None

    assert added_to_y(ops.add(X, Y)) is X
    assert added_to_y(ops.add(X, X)) is None
    assert added_to_y(ops.multiply(X, Y)) is None
