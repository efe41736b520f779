"""Imports run one way. Those inside functions and `TYPE_CHECKING` blocks count like any other."""

import ast
import graphlib
import importlib
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

ORDER = """
    manylane_workers errors wire limits checkpoints cache_folder derivations tracing profiling graph
    faults sources executable operators vm formats backends optimizer assembly templates builder
    runtime manylane onnx_backend text serving cli __main__
""".split()  # noqa: SIM905
"""Each package imports only from those before it. `manylane` itself is the public interface."""

RELEASED = {
    "manylane": """
        DeadlineError Graph GraphBuilder InputError LayerInfo ManylaneError MemorySource ModelError
        Network Outputs OverloadedError Priority Runtime Statistics TensorInfo UnsupportedError
        UsageError WorkingMemory custom_operator""",
    "manylane.backends": """
        Backend Failure Layer OptimizationViews Subgraph Substitution Tensor TensorInfo Workload""",
    "manylane.onnx_backend": "prepare run_model supports_device",
    "manylane.text": "Embedder Generator Reranker Token",
    "manylane.serving": "create_app",
    "manylane.serving.ray": "application",
}

FILES = {
    ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): file
    for root in (ROOT / "engine", ROOT / "workers")
    for file in root.rglob("*.py")
}


def imported_by(module):
    file, names = FILES[module], set()
    folder = module if file.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names.update(each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), folder)
            members = (f"{source}.{each.name}" for each in node.names)
            names.update(each if each in FILES else source for each in members)
    return names & FILES.keys() - {module}


@pytest.fixture(scope="module")
def imports():
    return {module: imported_by(module) for module in FILES}


def package(module):
    top, *rest = module.split(".")
    return rest[0] if top == "manylane" and rest else top


def reached_from(start, imports):
    """The packages that any module of one package leads to."""
    pending = [module for module in imports if package(module) == start]
    seen = set(pending)
    while pending:
        pending += (new := imports[pending.pop()] - seen)
        seen |= new
    return set(map(package, seen))


def test_no_modules_import_each_other_in_a_circle(imports):
    assert {*graphlib.TopologicalSorter(imports).static_order()} >= imports.keys()


def test_each_package_imports_only_from_those_before_it(imports):
    assert set(map(package, imports)) <= set(ORDER)
    against = [
        f"{module} imports {other}"
        for module, used in imports.items()
        for other in used
        if ORDER.index(package(other)) > ORDER.index(package(module))
    ]
    assert not against


def test_the_vm_needs_no_part_of_the_compiler(imports):
    reached = reached_from("vm", imports)
    assert "executable" in reached
    assert not reached & {"formats", "backends", "optimizer", "assembly"}


def test_the_workers_know_nothing_of_the_engine(imports):
    assert reached_from("manylane_workers", imports) == {"manylane_workers"}


@pytest.mark.parametrize("path", RELEASED)
def test_released_names_keep_their_paths(path):
    if path.endswith(".ray"):
        pytest.importorskip("ray")
    module = importlib.import_module(path)
    assert [name for name in RELEASED[path].split() if not hasattr(module, name)] == []
