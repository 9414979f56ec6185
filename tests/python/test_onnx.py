"""The node cases of ONNX's backend test suite, judged by its own comparison and tolerances."""

import collections

import pytest
from onnx_nodes import OPERATORS
from outside import require

onnx = require("onnx")
node_cases = require("onnx.backend.test.case.node")
runner = require("onnx.backend.test.runner")

# Importing a generator registers its cases. collect_testcases() would run every operator's.
for generator in ("attention", "softmax", "linear_attention"):
    require(f"{node_cases.__name__}.{generator}")
CASES = [case for case in node_cases._NodeTestCases if "_expanded" not in case.name]


def by_schema_name(parameters, edges, arrays):
    """A node marks an optional input or output that it leaves out with an empty edge."""
    names = [p.name.lower() for p, edge in zip(parameters, edges, strict=False) if edge]
    return dict(zip(names, arrays, strict=True))


def test_no_cases_have_gone_missing():
    found = collections.Counter(case.model.graph.node[0].op_type for case in CASES)
    assert found >= collections.Counter(Attention=93, Softmax=7, LinearAttention=25)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.removeprefix("test_"))
def test_node(client, case):
    [node], [opset], [(inputs, outputs)] = (
        case.model.graph.node,
        case.model.opset_import,
        case.data_sets,
    )
    schema = onnx.defs.get_schema(node.op_type, opset.version)
    expected = by_schema_name(schema.outputs, node.output, outputs)
    expected.pop("qk_matmul_output", None)

    results = OPERATORS[node.op_type](
        client,
        **by_schema_name(schema.inputs, node.input, inputs),
        **{a.name: onnx.helper.get_attribute_value(a) for a in node.attribute},
    )
    runner.Runner.assert_similar_outputs(
        list(expected.values()), [results[name] for name in expected], case.rtol, case.atol
    )
