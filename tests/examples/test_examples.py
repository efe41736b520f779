"""Runs every example, and every Python block of the README."""

import json
import re
import runpy
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from fastapi.testclient import TestClient
from tokenizers import Tokenizer, models, pre_tokenizers

from tests import zoo
from tests.examples.markdown import python_of
from tests.text import encoders

ROOT = Path(__file__).parents[2]
APPLICATION = ROOT / "examples" / "fastapi_app.py"
AUDIO = ROOT / "examples" / "audio_streams.py"
RETRIEVAL = ROOT / "examples" / "retrieval.py"
SCRIPTS = sorted(set((ROOT / "examples").glob("*.py")) - {APPLICATION, AUDIO, RETRIEVAL})

ENCODER = """
<ir_version: 10, opset_import: ["": 21]>
encoder (int64[b, n] input_ids, int64[b, n] attention_mask, int64[b, n] token_type_ids)
    => (float[b, n, 2] last_hidden_state) <float[3, 2] table = {1, 1, 6, 0, 0, 8}> {
    last_hidden_state = Gather(table, input_ids)
}
"""
RUN_WITH_AWAIT = """
import ast, asyncio, sys
result = eval(compile(sys.stdin.read(), "README.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))
if result is not None:
    asyncio.run(result)
"""


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_a_script_runs(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(script, run_name="__main__")
    assert capsys.readouterr().out


def test_each_audio_stream_finds_its_own_speech(tmp_path, monkeypatch, capsys):
    model, call = zoo.path("silero_vad_f32.onnx"), runpy.run_path(AUDIO)["made_up_call"](0)
    with wave.open(str(tmp_path / "call.wav"), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes((call * 32768).astype("<i2").tobytes())

    def lines(*arguments):
        monkeypatch.setattr(sys, "argv", [str(AUDIO), "--model", str(model), *arguments])
        runpy.run_path(AUDIO, run_name="__main__")
        return [line.split()[-1] for line in capsys.readouterr().out.splitlines()[:-1]]

    together = lines("--streams", "24")
    assert len(set(together)) == 8
    assert all(re.fullmatch(r"\.+#[#.]{10,}\.", line) for line in together)
    assert lines("--streams", "1", str(tmp_path / "call.wav")) == together[:1]


def test_the_retrieval_service_indexes_at_low_priority(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    models = (
        f"--encoder={encoders.write(tmp_path / 'e')}",
        f"--reranker={encoders.write(tmp_path / 'r', 1)}",
    )
    monkeypatch.setattr(sys, "argv", [str(RETRIEVAL), *models])
    runpy.run_path(RETRIEVAL, run_name="__main__")
    assert capsys.readouterr().out.count(" ms: ") == 4
    events = map(json.loads, Path("retrieval.jsonl").read_text().splitlines())
    runs = {(x["tenant"], x["priority"]) for x in events if x["event"] == "inference.profile"}
    assert runs == {
        (name, level) for name in ("statements", "strings") for level in ("LOW", "HIGH")
    }


def test_the_fastapi_application_serves_two_tenants(tmp_path, monkeypatch):
    (tmp_path / "onnx").mkdir()
    onnx.save(onnx.parser.parse_model(ENCODER), tmp_path / "onnx" / "model.onnx")
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "east": 1, "north": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setenv("ENCODER", str(tmp_path))
    with TestClient(runpy.run_path(APPLICATION)["app"]) as client:
        found = client.post("/search", json={"text": "north east"}).json()
        indexed = client.post("/index", json={"texts": ["east", "north"]}).json()
    np.testing.assert_allclose([found, *indexed], [[0.6, 0.8], [1, 0], [0, 1]], rtol=1e-6)


def run_with_await(program, folder):
    command = [sys.executable, "-c", RUN_WITH_AWAIT]
    return subprocess.run(
        command, input=program, cwd=folder, capture_output=True, encoding="utf-8", timeout=600
    )


def test_a_broken_block_would_be_noticed(tmp_path):
    markdown = (
        "```python\nx = 0\n```\n```sh\nls\n```\n  ```python\n  await asyncio.sleep(1 / x)\n  ```"
    )
    errors = run_with_await(python_of(markdown), tmp_path).stderr
    assert '"README.md", line 8' in errors and "ZeroDivisionError" in errors


def test_the_readme_runs_from_top_to_bottom(tmp_path):
    program = python_of((ROOT / "README.md").read_text(encoding="utf-8"))
    if not program.strip():
        pytest.skip("the README has no Python")
    if "hf://" in program:
        zoo.catalogue()  # Where there is no zoo, nothing is downloaded.
    process = run_with_await(program, tmp_path)
    assert process.returncode == 0, process.stderr
