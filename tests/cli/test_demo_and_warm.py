import importlib.util

import pytest

from manylane.backends.cpu.toolchain.kernel import Kernel
from manylane.cli import demo
from tests import zoo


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


def test_warm(manylane, monkeypatch):
    loaded, load = set(), Kernel.load
    monkeypatch.setattr(Kernel, "load", lambda kernel: (loaded.add(kernel.name), load(kernel)))
    common = {"matrices.windows", "depthwise.depthwise", "winograd.convolve", "attention.attention"}
    assert manylane("warm small.onnx --json").json["warmed"][0]["model"] == "small.onnx"
    assert "copy.copy" in loaded and not common & loaded
    assert "ready after" in manylane("warm").out
    assert common <= loaded
