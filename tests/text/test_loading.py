import json

import onnx.parser
import pytest
from huggingface_hub import constants
from tokenizers import Padding, Tokenizer, Truncation

from manylane import InputError, ModelError, Runtime, UsageError
from manylane.text import Generator
from tests.formats.test_hub import COMMIT, put
from tests.networks.helpers import oracle
from tests.text.folders import (
    TURN,
    compiled,
    decoder,
    greedy,
    grouped_decoder,
    ids_of,
    some_ids,
    write,
)

PROMPT = some_ids(5)


async def test_keywords_go_to_the_runtime(runtime, folder):
    generator = await Generator.load(runtime, f"{folder}/", tenant="chat")
    assert runtime.networks == (generator.network,)
    assert (generator.network.name, generator.network.properties.tenant) == ("tiny", "chat")
    assert [each.name for each in generator.network.inputs] == ["input_ids", "attention_mask"]


@pytest.mark.parametrize("inputs", [{"positions": True}, {"branch": True}], ids=str)
def test_a_network_gets_the_inputs_that_it_takes(runtime, tmp_path, inputs):
    generator = Generator.load_blocking(runtime, write(tmp_path, decoder(**inputs)))
    assert ids_of(generator, some_ids(260)) == greedy(some_ids(260), 8)


@pytest.mark.parametrize(
    ("file", "keywords", "settings"),
    [
        ("onnx/model.onnx", {}, {"config": None, "tokenizer_config": None}),
        ("onnx/q4.onnx", {"file": "onnx/q4.onnx"}, {}),
        ("phi.onnx", {}, {"genai_config": {"model": {"decoder": {"filename": "phi.onnx"}}}}),
    ],
)
def test_the_model_is_found(runtime, tmp_path, file, keywords, settings):
    generator = Generator.load_blocking(
        runtime, write(tmp_path, None, file, **settings), **keywords
    )
    assert ids_of(generator, PROMPT) == greedy(PROMPT, 8)


@pytest.mark.parametrize("backends", [["cpu", "reference"], ["reference"]], ids=str)
def test_a_folder_of_onnxruntime_genai(tmp_path, backends):
    model, config = grouped_decoder()
    write(tmp_path, model, config=None, genai_config=config)
    with Runtime(threads=2) as runtime:
        generator = Generator.load_blocking(runtime, tmp_path, backends=backends)
        for prompt in (PROMPT, some_ids(300), some_ids(320)):
            expected = greedy(prompt, 8, oracle(model.SerializeToString()), depth=16)
            assert ids_of(generator, prompt) == expected


def test_a_repository_of_the_hub(runtime, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    made, repo = write(tmp_path / "made", file="onnx/model.onnx"), tmp_path / "models--me--chat"
    for file in made.rglob("*.*"):
        put(repo, file.relative_to(made), file.read_bytes(), "blob")
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(COMMIT)
    for source in ("hf://me/chat", "hf://me/chat@main/", repo / "snapshots" / COMMIT):
        assert ids_of(Generator.load_blocking(runtime, source), PROMPT) == greedy(PROMPT, 8)
    with pytest.raises(ModelError, match=r"'hf://me/other' has no tokenizer\.json \(the hub"):
        Generator.load_blocking(runtime, "hf://me/other")


def test_files_as_windows_and_trainers_save_them(runtime, generator, tmp_path):
    tokenizer = Tokenizer.from_file(write(tmp_path) / "tokenizer.json")
    tokenizer.padding, tokenizer.truncation = Padding(length=64), Truncation(3)
    tokenizer.save(tmp_path / "tokenizer.json")
    for file in tmp_path.glob("*.json"):
        encoding = "utf-16" if file.stem == "config" else "utf-8-sig"
        file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    for prompt in ("Hello there", [{"role": "user", "content": "é"}]):
        assert ids_of(Generator.load_blocking(runtime, tmp_path), prompt) == ids_of(
            generator, prompt
        )


@pytest.mark.parametrize("place", ["generation_config", "genai_config", "config", "tokenizer"])
def test_every_file_may_name_an_end(runtime, tmp_path, place):
    answer = greedy(PROMPT, 4)
    ends = {"eos_token_id": [TURN, answer[3]]}
    settings = {
        "generation_config": {"generation_config": ends},
        "genai_config": {"genai_config": {"model": ends}},
        "config": {"config": {"eos_token_id": answer[3]}, "generation_config": {"eos_token_id": 0}},
        "tokenizer": {
            "config": {"eos_token_id": TURN},
            "tokenizer_config": {"eos_token": compiled().id_to_token(answer[3])},
        },
    }
    generator = Generator.load_blocking(runtime, write(tmp_path, **settings[place]))
    assert ids_of(generator, PROMPT, ignore_eos=False) == answer[:3]
    assert ids_of(generator, PROMPT, 4, ignore_eos=True) == answer


@pytest.mark.parametrize(
    "settings",
    [
        {"genai_config": {"model": {"context_length": 9}}},
        {"config": {"n_positions": 9}},
        {"config": {"max_position_embeddings": -1, "n_positions": 1e30, "n_ctx": 9.0}},
        {"config": {"text_config": {"max_position_embeddings": 9}}},
        {"config": None, "tokenizer_config": {"model_max_length": 9}},
    ],
)
def test_every_file_may_give_the_context(runtime, tmp_path, settings):
    generator = Generator.load_blocking(runtime, write(tmp_path, **settings))
    assert len(ids_of(generator, PROMPT, None)) == 4
    with pytest.raises(InputError, match="has 9 tokens, but the model's context is 9"):
        ids_of(generator, some_ids(9))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("model.onnx", None, "has no model.onnx or onnx/model.onnx"),
        ("tokenizer.json", b"{}", "tokenizer.json in .* cannot be read"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("config.json", b'{"a": ', "config.json in .* cannot be read"),
        ("config.json", b'{"a": "\xe9"}', "config.json in .* not UTF-8"),
        ("config.json", b'{"n_ctx": "512"}', "n_ctx of config.json .* whole number, not '512'"),
        ("config.json", b'{"n_ctx": NaN}', "n_ctx of config.json .* whole number, not nan"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("config.json", json.dumps({"is_encoder_decoder": True}).encode(), "a decoder alone"),
        ("generation_config.json", b'{"eos_token_id": "2"}', "eos_token_id of generation_config"),
    ],
)
def test_a_missing_or_damaged_file_is_named(runtime, tmp_path, name, content, message):
    write(tmp_path)
    if content is None:
        (tmp_path / name).unlink()
    else:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        Generator.load_blocking(runtime, tmp_path)


@pytest.mark.parametrize("file", [None, "q4.onnx"])
def test_a_missing_model_names_those_that_are_there(runtime, tmp_path, file):
    with pytest.raises(ModelError, match=r"has no .* such as onnx/model_q4\.onnx$"):
        Generator.load_blocking(runtime, write(tmp_path, file="onnx/model_q4.onnx"), file=file)


def test_missing_weights_are_named(runtime, tmp_path):
    model = write(tmp_path) / "model.onnx"
    onnx.save(decoder(), model, save_as_external_data=True, location="model.onnx.data")
    (tmp_path / "model.onnx.data").unlink()
    with pytest.raises(ModelError, match=r"model\.onnx\.data"):
        Generator.load_blocking(runtime, tmp_path)


def test_an_encoder_is_refused(runtime, tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        other (int64[b, n] input_ids) => (float[b, n, 2] hidden)
        <float[3, 2] table = {1, 1, 6, 0, 0, 8}> { hidden = Gather(table, input_ids) }""")
    with pytest.raises(ModelError, match=r"not a decoder.*no inputs for the cache"):
        Generator.load_blocking(runtime, write(tmp_path, model))


def test_a_decoder_that_needs_other_inputs_is_refused_and_unloaded(runtime, tmp_path):
    text = onnx.printer.to_text(decoder(positions=True)).replace("position_ids", "image_places")
    with pytest.raises(ModelError, match=r"not a decoder.*also needs 'image_places'"):
        Generator.load_blocking(runtime, write(tmp_path, onnx.parser.parse_model(text)))
    assert not runtime.networks


def test_mistaken_arguments(runtime, folder):
    for source, keywords, error, message in [
        (folder / "gone", {}, ModelError, "does not exist"),
        (folder / "model.onnx", {}, ModelError, "is not a folder"),
        (folder, {"file": "q4.onnx"}, ModelError, "has no q4.onnx"),
        (folder, {"file": 3}, UsageError, "file must be"),
        (b"bytes", {}, UsageError, "a folder or hf://"),
        ("hf://me", {}, UsageError, "must have the form"),
        (folder, {"colour": 1}, UsageError, "no keyword 'colour'"),
        (folder, {"async_enabled": False}, UsageError, "async_enabled"),
    ]:
        with pytest.raises(error, match=message):
            Generator.load_blocking(runtime, source, **keywords)
    with pytest.raises(UsageError, match="must be a Runtime"):
        Generator.load_blocking(folder, runtime)
