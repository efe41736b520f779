import runpy
from pathlib import Path

import numpy as np
import pytest

import manylane as ml
from manylane.backends.reference import ReferenceBackend
from manylane.backends.registry import create_backends

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package that declares the example backend, and two that are broken."""
    folder = tmp_path / "pruning-1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: pruning\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(
        "[manylane.backends]\n"
        "pruning = pruning_backend:PruningBackend\n"
        "missing = pruning_backend:Missing\n"
        "other = builtins:dict\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)


def test_the_example_substitutes_one_layer_fails_one_and_leaves_one(installed):
    graph = runpy.run_path(EXAMPLES / "pruning_backend.py")["build_network"]()
    x = np.random.default_rng(0).normal(size=(5, 16)).astype(np.float32)
    with ml.Runtime() as runtime:
        network = runtime.load_blocking(graph, backends=["pruning", "reference"])
        plain = runtime.load_blocking(graph, backends=["reference"])
        assert [(layer.op, layer.backend) for layer in network.layers] == [
            ("PrunedMatMul", "pruning"),
            ("Relu", "pruning"),
            ("MatMul", "reference"),
        ]
        np.testing.assert_allclose(network.run(x)["y"], plain.run(x)["y"], atol=1e-5)


def test_the_example_runs_as_a_script(capsys):
    runpy.run_path(EXAMPLES / "pruning_backend.py", run_name="__main__")
    assert "PrunedMatMul" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["gpu"], "no backend 'gpu'; the installed ones are cpu, reference, .*pruning"),
        (["missing"], "could not be created"),
        (["other"], "not a Backend"),
        ([], "must be a list"),
        ("cpu", "must be a list"),
        ([ReferenceBackend], "a name or an instance"),
        (["reference", ReferenceBackend()], "twice"),
    ],
)
def test_bad_lists_of_backends(installed, names, cause):
    with pytest.raises(ml.UsageError, match=cause):
        create_backends(names)
