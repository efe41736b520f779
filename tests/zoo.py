"""Real models for tests. The zoo is a folder beside the checkout, or `MANYLANE_ZOO`."""

import functools
import importlib.util
import os
import sys
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("MANYLANE_ZOO", Path(__file__).parents[2] / "shared" / "zoo"))


@functools.cache
def catalogue():
    """The zoo's own module: `MODELS`, `feed`, `oracle` and the peers."""
    if not (FOLDER / "zoo.py").exists():
        pytest.skip(f"the model zoo is not at {FOLDER}")
    spec = importlib.util.spec_from_file_location("model_zoo", FOLDER / "zoo.py")
    module = sys.modules["model_zoo"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def path(name):
    file = catalogue().path(name)
    if not file.exists():
        pytest.skip(f"{name} has not been exported into the zoo")
    return file


def feed(name, seed=0):
    return catalogue().feed(name, seed)


def exported(name):
    """One of the files or folders that the zoo's `export_text_models.sh` makes."""
    file = catalogue().path("resnet50_f32.onnx").parent / name
    if not file.exists():
        pytest.skip(f"{name} has not been exported into the zoo")
    return file
