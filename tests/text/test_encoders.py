import asyncio
import json
import threading

import numpy as np
import pytest
import safetensors.numpy
import trio

import manylane as ml
from manylane.runtime import series
from manylane.text import Embedder, Reranker
from manylane.text.encoder import Feeds
from tests import zoo
from tests.networks.helpers import noise, oracle
from tests.runtime.helpers import until
from tests.text import encoders, folders
from tests.text.encoders import TEXTS

ENDLESS = ["the thing"] * 200_000


def assert_close(found, expected):
    assert (found.dtype, found.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.fixture
def embedder(runtime, tmp_path):
    return Embedder.load_blocking(runtime, encoders.write(tmp_path / "tiny"))


def usage(runtime, tenant="default"):
    return runtime.statistics().tenants[tenant]


async def test_vectors_come_in_the_order_of_their_texts(embedder):
    texts = [*TEXTS, *[f"{n} the " * (n % 9) for n in range(300)]]
    expected = encoders.vectors(texts)
    assert_close(await embedder.embed(iter(texts)), expected)
    assert_close(embedder.embed_blocking(texts), expected)
    assert_close(await asyncio.to_thread(trio.run, embedder.embed, texts), expected)
    assert (await embedder.embed([])).shape == (0, encoders.WIDTH)


@pytest.mark.parametrize(
    ("settings", "chosen", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, None, lambda x: x[0]),
        ({"pooling_mode": "lasttoken"}, None, lambda x: x[-1]),
        ({"pooling_mode": "max"}, "mean", lambda x: x.mean(0)),
        (None, "first", lambda x: x[0]),
        ({"pooling_mode_weightedmean_tokens": True}, None, lambda x: np.arange(1, len(x) + 1) @ x),
        (
            {"pooling_mode_mean_sqrt_len_tokens": True, "pooling_mode_max_tokens": True},
            None,
            lambda x: np.concatenate([x.max(0), x.sum(0) / np.sqrt(len(x))]),
        ),
    ],
)
def test_pooling(runtime, tmp_path, settings, chosen, pool):
    folder = encoders.write(tmp_path, pooling=settings, file="onnx/model.onnx")
    embedder = Embedder.load_blocking(runtime, folder, pooling=chosen)
    assert_close(embedder.embed_blocking(TEXTS), encoders.vectors(TEXTS, pool))


def test_the_rest_of_sentence_transformers_settings(runtime, tmp_path):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3": "Normalize"}
    folder = encoders.write(
        tmp_path,
        pooling={"include_prompt": False},
        modules=[{"path": path, "type": f"models.{kind}"} for path, kind in kinds.items()],
        sentence_bert_config={"max_seq_length": 12, "do_lower_case": True},
        config_sentence_transformers={"default_prompt_name": "q", "prompts": {"q": "q:"}},
    )
    with pytest.raises(ml.ModelError, match="2_Dense, which is not a plain layer"):
        Embedder.load_blocking(runtime, folder)
    weights, bias = noise(5, encoders.WIDTH), noise(5)
    (folder / "2_Dense").mkdir()
    arrays = {"linear.weight": weights, "linear.bias": bias}
    safetensors.numpy.save_file(arrays, folder / "2_Dense" / "model.safetensors")
    found = Embedder.load_blocking(runtime, folder).embed_blocking(["THE Thing", "x" * 99])
    texts = ["q:the thing", "q:" + "x" * 99]
    assert_close(
        found, encoders.vectors(texts, lambda x: np.tanh(weights @ x[3:].mean(0) + bias), 12)
    )


def test_settings_as_people_save_them(runtime, tmp_path):
    folder = encoders.write(tmp_path, pooling={})
    text = json.dumps({"pooling_mode_cls_token": True}, indent=2).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        (folder / "1_Pooling" / "config.json").write_bytes(text.encode(encoding))
        found = Embedder.load_blocking(runtime, folder).embed_blocking(TEXTS)
        assert_close(found, encoders.vectors(TEXTS, lambda x: x[0]))


@pytest.mark.parametrize("labels", [1, 3])
async def test_scores(runtime, tmp_path, labels):
    reranker = await Reranker.load(runtime, encoders.write(tmp_path, labels))
    expected = encoders.scores("which", TEXTS, labels)
    assert_close(await reranker.score("which", TEXTS), expected)
    assert_close(reranker.score_blocking("which", TEXTS), expected)
    assert len(await reranker.score("which", [])) == 0
    with pytest.raises(ml.InputError, match=r"passage 3, with the query: it has \d+ tokens"):
        await reranker.score("which", TEXTS, truncate=False)


@pytest.mark.parametrize(
    ("texts", "keywords", "kind", "cause"),
    [
        ("one text", {}, ml.InputError, "must be a list of strings, not str"),
        (["a", None], {}, ml.InputError, "text 1 must be a string, not NoneType"),
        (["a", "\ud800"], {}, ml.InputError, "text 1: the text cannot be tokenized"),
        (TEXTS, {"truncate": False}, ml.InputError, "text 3: .* the model's length is 48"),
        (["a" * (2 << 20)], {"truncate": False}, ml.InputError, "2,097,152 characters"),
        (TEXTS, {"priority": 1}, ml.UsageError, "priority"),
        (ENDLESS, {"timeout": 0.05}, ml.DeadlineError, "timeout of 0.05 s passed"),
        (TEXTS, {"timeout": 0}, ml.DeadlineError, "timeout of 0 s passed"),
    ],
    ids=range(8),
)
async def test_a_call_that_fails_leaves_nothing(runtime, embedder, texts, keywords, kind, cause):
    with pytest.raises(kind, match=cause):
        await embedder.embed(texts, **keywords)
    with pytest.raises(kind, match=cause):
        embedder.embed_blocking(texts, **keywords)
    await until(lambda: not runtime._core.pool.jobs)
    assert_close(await embedder.embed(TEXTS), encoders.vectors(TEXTS))


def test_a_model_of_another_kind_is_refused_and_unloaded(runtime, tmp_path, folder):
    fixed = folders.write(tmp_path / "fixed", encoders.model(length=48))
    for kind, source, cause in [
        (Embedder, encoders.write(tmp_path / "scores", 1), "may be for a Reranker"),
        (Reranker, encoders.write(tmp_path / "vectors"), "may be for an Embedder"),
        (Embedder, folder, "it also needs 'past_key_values"),
        (Embedder, fixed, "exactly 48 tokens"),
    ]:
        with pytest.raises(ml.ModelError, match=cause):
            kind.load_blocking(runtime, source)
    assert not runtime.networks
    with pytest.raises(ml.UsageError, match="pooling must be one of cls"):
        Embedder.load_blocking(runtime, fixed, pooling="median")


async def test_a_long_list_is_one_request_with_few_runs_under_way(runtime, embedder):
    runtime.set_tenant("indexer", max_pending=2, memory_budget=1 << 20)
    indexing = asyncio.create_task(embedder.embed(ENDLESS, tenant="indexer"))
    await until(lambda: usage(runtime, "indexer").completed > 100)
    assert usage(runtime, "indexer").pending == 1
    assert len(runtime._core.pool.jobs) <= 2 + 2 * series.MOST_MEMBERS
    assert_close(await embedder.embed(TEXTS, tenant="indexer"), encoders.vectors(TEXTS))
    second = asyncio.create_task(embedder.embed(ENDLESS, tenant="indexer"))
    await asyncio.sleep(0)
    with pytest.raises(ml.OverloadedError, match="max_pending of 2"):
        await embedder.embed(TEXTS, tenant="indexer")
    for task in (indexing, second):
        task.cancel()
    await until(lambda: not runtime._core.pool.jobs)
    assert usage(runtime, "indexer").refused == 1


async def test_tokenizing_is_on_a_worker_and_is_charged(runtime, embedder, monkeypatch):
    threads, encode = set(), Feeds._encode

    def watched(self, texts):
        threads.add(threading.current_thread().name)
        sum(range(1_000_000))
        return encode(self, texts)

    monkeypatch.setattr(Feeds, "_encode", watched)
    await embedder.embed(TEXTS, tenant="guest")
    await until(lambda: usage(runtime, "guest").cpu_us > 10_000)
    assert threads and all(name.startswith("manylane worker") for name in threads)


async def test_a_call_ends_on_its_own_version_even_while_its_loop_is_blocked(embedder):
    texts = TEXTS * 20
    call = asyncio.create_task(embedder.embed(texts))
    await asyncio.sleep(0)
    embedder.network.unload_blocking()
    assert_close(await call, encoders.vectors(texts))


def test_one_thread_is_enough(tmp_path):
    with ml.Runtime(threads=1) as runtime:
        embedder = Embedder.load_blocking(runtime, encoders.write(tmp_path))
        assert_close(embedder.embed_blocking(TEXTS * 9), encoders.vectors(TEXTS * 9))


def test_a_real_cross_encoder_agrees_with_onnx_runtime(runtime):
    folder = zoo.exported("reranker")
    reranker, session = Reranker.load_blocking(runtime, folder), oracle(folder / "model.onnx")
    query, passages = "Where is Paris?", ["Paris is in France.", "猫が好き", "word " * 600]
    expected = []
    for passage in passages:
        encoding = reranker._files.tokenizer.encode(query, passage, most=512)
        rows = encoding.ids, encoding.attention_mask, encoding.type_ids
        feed = {x.name: np.array([row]) for x, row in zip(session.get_inputs(), rows, strict=True)}
        expected.append(session.run(None, feed)[0].item())
    np.testing.assert_allclose(reranker.score_blocking(query, passages), expected, atol=2e-3)
