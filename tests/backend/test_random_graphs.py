"""The backend's rewritten graphs compute what the original ones do, forward and backward."""

import pytest
from backend import assert_as_accurate, compiled_without_codegen
from cases.random_graphs import RandomGraph


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_keeps_its_results_and_gradients(target, seed):
    graph = RandomGraph(seed)
    compiled = compiled_without_codegen(graph, target.config(), fullgraph=True, dynamic=False)
    inputs = [x.to(target.device) for x in graph.inputs()]
    assert_as_accurate(compiled, graph, inputs, trains=seed % 4 > 0)
    assert not compiled.left


@pytest.mark.parametrize("seed", range(100, 108))
def test_a_random_graph_serves_any_number_of_rows(target, seed):
    graph = RandomGraph(seed)
    compiled = compiled_without_codegen(graph, target.config(), fullgraph=True)
    counts = []
    for leading in [(3, 5), (6, 7), (2, 11), (9, 2)]:
        inputs = [x.to(target.device) for x in graph.inputs(leading)]
        assert_as_accurate(compiled, graph, inputs, trains=seed % 4 > 0)
        counts.append(len(compiled.fused))
    assert counts[0] < counts[1] == counts[-1] or not counts[0]
