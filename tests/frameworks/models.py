"""ONNX models that allocate as much as they are told to."""

import numpy
from onnx import TensorProto, helper, numpy_helper


def hungry() -> bytes:
    nodes = [
        helper.make_node("Expand", ["x", "size"], ["big"]),
        helper.make_node("Slice", ["big", "0", "1"], ["y"]),
    ]
    inputs = [
        helper.make_tensor_value_info("x", TensorProto.FLOAT, [1]),
        helper.make_tensor_value_info("size", TensorProto.INT64, [1]),
    ]
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, [None])]
    bounds = [helper.make_tensor(str(bound), TensorProto.INT64, [1], [bound]) for bound in (0, 1)]
    graph = helper.make_graph(nodes, "hungry", inputs, outputs, bounds)
    return _serialised(graph)


def weighty(size: int) -> bytes:
    """A model with one initializer of `size` MiB."""
    weights = numpy_helper.from_array(numpy.zeros(size << 18, numpy.float32), "weights")
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [None]) for name in "xy")
    graph = helper.make_graph(
        [helper.make_node("Add", ["x", "weights"], ["y"])], "weighty", [x], [y], [weights]
    )
    return _serialised(graph)


def _serialised(graph) -> bytes:
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9
    ).SerializeToString()


def take(session, size: int) -> None:
    """Runs the model with a temporary of `size` MiB."""
    session.run(None, {"x": numpy.ones(1, numpy.float32), "size": numpy.array([size << 18])})
