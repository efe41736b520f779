"""The manual's Python runs, on small models under the names that it uses, and its links lead on."""

import ast
import asyncio
import logging
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import manylane as ml
from tests import zoo
from tests.examples.markdown import python_of
from tests.networks.helpers import model
from tests.serving.helpers import serving
from tests.text import encoders, folders

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ROW = np.ones((1, 3), np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    encoders.write(folder / "models" / "minilm")
    encoders.write(folder / "models" / "reranker", labels=1)
    folders.write(folder / "models" / "chat")
    small = model("g (float[n, 3] x) => (y) { y = Relu(x) }")
    (folder / "model.onnx").write_bytes(small)
    (folder / "models" / "ranker.onnx").write_bytes(small)
    pool = model("g (float[n, 3, 224, 224] x) => (y) { y = GlobalAveragePool(x) }")
    (folder / "classifier.onnx").write_bytes(pool)
    (folder / "keys.toml").write_text('version = 1\n[tenants.a]\nkeys = ["k"]\nadmin = true\n')
    return folder


@pytest.fixture
def run(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(logging.getLogger("manylane"), "handlers", [])

    def run_page(page, change=str, **names):
        program = change(python_of((ROOT / "docs" / page).read_text(encoding="utf-8")))
        assert program.strip()
        with ml.Runtime(threads=1) as runtime:
            names |= {"runtime": runtime, "inputs": ROW}
            code = compile(program, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if (coroutine := eval(code, names)) is not None:
                asyncio.run(coroutine)
        return names

    yield run_page
    logging.getLogger("manylane").setLevel(logging.NOTSET)


@pytest.mark.parametrize(
    "page", ["api", "backends", "graphs", "logs", "profiling", "serving", "tenants", "text"]
)
def test_a_page_runs(run, page):
    run(f"{page}.md")


def test_the_page_on_state_runs(run, folder):
    async def frames():
        yield np.zeros((1, 576), np.float32)

    shutil.copy(zoo.path("silero_vad_f32.onnx"), folder / "silero_vad.onnx")
    assert run("state.md", microphone=frames())["outputs"][0].shape == (1, 1)


def test_the_page_on_formats_runs(run, folder):
    from tests.tflite.test_files import addition, signature, with_zip
    from tests.tflite.writer import assemble, pack

    signed = assemble(addition())
    signed.signatureDefs = [signature("encode", 0, {"x": 0}, {"sum": 2})]
    (folder / "model.tflite").write_bytes(with_zip(pack(signed), **{"labels.txt": b"cat"}))
    name = "tflm_mnist_lstm_f32.tflite"
    shutil.copy(zoo.path(name), folder / "wake_word.tflite")
    names = run("formats.md", model=onnx.load("model.onnx"), x=ROW, frames=[zoo.feed(name)] * 2)
    assert len(names["scores"]) == 2


def test_the_page_on_protocols_runs(run, folder, tmp_path):
    with serving(folder / "models", tmp_path) as server:
        host = server.address.removeprefix("http://")
        assert run("protocols.md", lambda text: text.replace("localhost:8000", host))["vector"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    text = re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))
    for file, heading in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            names = [re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles]
            assert heading in names, f"{file}#{heading}"
