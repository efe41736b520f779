"""Runs graphs layer by layer, so that a pass can be judged with nothing else involved."""

from collections import Counter

import numpy as np

from manylane.backends.reference import ReferenceBackend
from manylane.formats.copying import copy_graph
from manylane.graph import subgraphs
from manylane.operators import OPERATORS
from manylane.optimizer import optimize


def evaluate(graph, feed, backends=()):
    """The graph's outputs, for inputs by name."""
    by_name = {backend.name: backend for backend in backends}
    return _finish(_steps(graph, [feed[tensor.name] for tensor in graph.inputs], by_name))


def _finish(steps):
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return stop.value


def _steps(graph, inputs, backends):
    values = dict(zip(graph.inputs, inputs, strict=True))
    for layer in (x for y in graph.layers for x in (not y.backend and y.expansion) or [y]):
        arguments = [x and (values[x] if x.value is None else x.value) for x in layer.inputs]
        if bodies := subgraphs(layer):
            bodies = {key: _body(body, backends) for key, body in bodies.items()}
            meaning = OPERATORS[layer.op].compute
            results = yield from meaning(*arguments, **layer.attributes | bodies)
        else:
            backend = backends.get(layer.backend, ReferenceBackend())
            infos = [x and x.info for x in layer.inputs], [y.info for y in layer.outputs]
            results = backend.create_workload(layer, *infos)(*arguments)
        for tensor, value in zip(layer.outputs, results, strict=False):
            _check_description(tensor, value)
            values[tensor] = value
    return [values[tensor] for tensor in graph.outputs]


def _body(graph, backends):
    return lambda *inputs: _steps(graph, inputs, backends)


def _check_description(tensor, value):
    if tensor.kind == "tensor":
        assert value.dtype == tensor.dtype, tensor
    if tensor.shape is not None:
        sizes = zip(tensor.shape, value.shape, strict=True)
        assert all(dim == size for dim, size in sizes if isinstance(dim, int)), tensor


def random_feed(graph, seed=0, open_size=3):
    rng = np.random.default_rng(seed)
    feed = {}
    for tensor in graph.inputs:
        shape = [dim if isinstance(dim, int) else open_size for dim in tensor.shape]
        values = rng.integers(0, 2, shape) if tensor.dtype.kind in "biu" else rng.normal(size=shape)
        feed[tensor.name] = np.asarray(values, tensor.dtype)
    return feed


def weights(*shape, seed=1):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def operators(graph):
    return Counter(layer.op for layer in graph.layers)


def built(builder, *outputs):
    return copy_graph(builder.build({f"y{slot}": tensor for slot, tensor in enumerate(outputs)}))


def optimized(builder, *outputs, feed=None, tolerance=1e-5, **options):
    """The optimized graph, once it has given the answers of the graph as it was built."""
    graph = built(builder, *outputs)
    feed = feed or random_feed(graph)
    expected = evaluate(graph, feed)
    optimize(graph, [ReferenceBackend()], **options)
    assert [tensor.name for tensor in graph.outputs] == [f"y{n}" for n in range(len(outputs))]
    assert_same(evaluate(graph, feed), expected, tolerance)
    return graph


def assert_same(found, expected, tolerance=1e-5):
    for a, b in zip(found, expected, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        a, b = a.astype(np.float64), b.astype(np.float64)
        scale = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)
