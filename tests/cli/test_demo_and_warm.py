import importlib.util
from pathlib import Path

import pytest

from manylane.backends.cpu.toolchain.kernel import Kernel
from manylane.cli import demo
from tests import zoo
from tests.runtime.helpers import run_program


def test_the_demo_finds_the_right_answers(manylane):
    pytest.importorskip("tokenizers")
    zoo.catalogue()  # Where there is no zoo, nothing is downloaded.
    result = manylane("demo --json --log demo.jsonl").json
    assert [(row["tenant"], row["query"], row["answer"]) for row in result["answers"]] == [
        (tenant, query, document)
        for tenant, library in demo.TENANTS.items()
        for query, document in zip(library.queries, library.documents, strict=False)
    ]
    report = manylane("report demo.jsonl --json").json
    assert {row["tenant"]: row["runs"] for row in report["tenants"]} == {
        "helpdesk": 9,
        "kitchen": 9,
    }


def test_the_demo_names_the_extra_that_it_needs(manylane, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    result = manylane("demo")
    assert (result.code, "pip install '.[hub]'" in result.err) == (2, True)


def test_warming_a_model_loads_its_kernels_alone(manylane, monkeypatch):
    asked, prepare = set(), Kernel.prepare
    monkeypatch.setattr(Kernel, "prepare", lambda each: asked.add(each.name) or prepare(each))
    assert manylane("warm small.onnx --json").json["warmed"][0]["model"] == "small.onnx"
    assert "copy.copy" in asked and "attention.attention" not in asked


def test_after_warming_a_new_process_compiles_nothing(manylane):
    assert "ready after" in manylane("warm").out
    models = [*map(str, (Path.cwd() / "small.onnx", *zoo.FOLDER.glob("models/*")))]
    run_program(f"""
        import sys
        from manylane.backends.native import compilers
        del compilers.submit
        with ml.Runtime() as runtime:
            for model in {models}:
                runtime.load_blocking(model, profiling=True).unload_blocking()
        assert not {{"numba", "llvmlite"}} & {{*sys.modules}}

        from manylane.backends.cpu.isa import current_target
        from manylane.backends.cpu.ops.inventory import inventory
        assert not any(kernel.prepare() for kernel in inventory(current_target()))
    """)
