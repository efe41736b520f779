"""`manylane serve` as a process, driven by OpenAI's own client."""

import http.client
import json

import httpx2
import numpy as np
import openai
import pytest

from tests.runtime import helpers as models
from tests.serving.helpers import serving, wait_for, write
from tests.text import encoders, folders
from tests.text.encoders import TEXTS

KEYS = """version = 1
tenants.one = {keys = ["one-key"], models = ["*"]}
tenants.two = {keys = ["two-key"], models = ["vectors"]}
"""
MESSAGES = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "chat", "temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("openai")
    folder = scratch / "models"
    encoders.write(folder / "vectors", file="onnx/model.onnx")
    encoders.write(folder / "scores" / "3", labels=1)
    folders.write(folder / "chat", config={"architectures": ["TinyForCausalLM"], "n_ctx": 10**6})
    folders.write(folder / "short")
    (encoders.write(folder / "leak") / "modules.json").symlink_to(scratch / "keys.toml")
    write(folder / "linear.onnx", models.linear())
    write(scratch / "keys.toml", KEYS.encode())
    preload = [f"--preload={name}" for name in ("vectors", "scores", "chat")]
    with serving(folder, scratch, "--keys", scratch / "keys.toml", *preload) as server:
        wait_for(lambda: server.events("server.ready"), 300)
        yield server


def connect(server, key="one-key"):
    return openai.OpenAI(base_url=f"http://{server.address}/v1", api_key=key, max_retries=0)


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


def post(server, path, **request):
    return httpx2.post(
        f"http://{server.address}{path}", json=request, headers={"x-api-key": "one-key"}
    )


def greedy_text(prompt, count, add_special_tokens=True):
    tokenizer = folders.compiled()
    ids = tokenizer.encode(prompt, add_special_tokens=add_special_tokens).ids
    return ids, tokenizer.decode(folders.greedy(ids, count))


def test_each_kind_is_found_preloaded_and_listed(server, client):
    assert [event["network"] for event in server.events("network.loaded")][:3] == [
        "vectors",
        "scores",
        "chat",
    ]
    assert [each.id for each in client.models.list()] == [
        "chat",
        "leak",
        "scores",
        "short",
        "vectors",
    ]
    assert client.models.retrieve("chat").owned_by == "manylane"
    assert [each.id for each in connect(server, "two-key").models.list()] == ["vectors"]


@pytest.mark.parametrize(
    "options", [{}, {"encoding_format": "float", "dimensions": encoders.WIDTH}]
)
def test_embeddings(server, options):
    client = connect(server, "two-key")
    reply = client.embeddings.create(model="vectors", input=TEXTS * 100, **options)
    assert [each.index for each in reply.data] == [*range(500)]
    found = [each.embedding for each in reply.data[-5:]]
    np.testing.assert_allclose(found, encoders.vectors(TEXTS), atol=2e-5)
    assert reply.usage.total_tokens == 100 * sum(
        len(encoders.ids(x)[: encoders.LENGTH]) for x in TEXTS
    )
    assert client.embeddings.create(model="vectors", input=TEXTS[0]).data[0].embedding == found[0]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_reranking(server, path):
    documents = [TEXTS[0], *[{"text": text} for text in TEXTS[1:]]]
    asked = {"query": "which", "documents": documents, "top_n": 3, "return_documents": True}
    reply = post(server, path, model="scores", max_chunks_per_doc=None, **asked).json()
    expected = 1 / (1 + np.exp(-encoders.scores("which", TEXTS)))
    assert reply["results"] == [
        {
            "index": at,
            "relevance_score": pytest.approx(expected[at], abs=1e-5),
            "document": {"text": TEXTS[at]},
        }
        for at in np.argsort(-expected)[:3]
    ]
    refusal = post(server, path, model="scores", max_tokens_per_doc=9, **asked)
    assert refusal.status_code == 400 and "'max_tokens_per_doc'" in refusal.json()["message"]


def test_a_chat_is_the_same_whole_and_streamed(client):
    ids, expected = greedy_text("<s>user: Hello<|turn|>\nassistant: ", 12, add_special_tokens=False)
    asked = {"messages": MESSAGES, "max_completion_tokens": 12, "n": 1, "seed": None, **GREEDY}
    reply = client.chat.completions.create(**asked)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        expected,
        "length",
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), 12)
    *chunks, last = client.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "length",
    )
    assert (
        last.usage.total_tokens == len(ids) + 12 and last.usage.prompt_tokens_details.cached_tokens
    )


def test_completions(client):
    (ids, first), (_, second) = greedy_text("the", 16), greedy_text("in a", 16)
    reply = client.completions.create(prompt=["the", "in a"], **GREEDY)
    assert [choice.text for choice in reply.choices] == [first, second]
    chunks = client.completions.create(prompt=ids, stream=True, **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in chunks) == first
    stop = next(char for char in first[1:] if char not in (first[0], "\ufffd"))
    (choice,) = client.completions.create(prompt="the", stop=stop, **GREEDY).choices
    assert (choice.text, choice.finish_reason) == (first.partition(stop)[0], "stop")


@pytest.mark.parametrize(
    ("changes", "kind", "param", "code"),
    [
        ({"n": 2}, openai.BadRequestError, "n", None),
        ({"logprobs": True}, openai.BadRequestError, "logprobs", None),
        ({"tools": [{"type": "function"}]}, openai.BadRequestError, "tools", None),
        ({"extra_body": {"min_p": 0.1}}, openai.BadRequestError, "min_p", None),
        ({"temperature": -1}, openai.BadRequestError, "temperature", None),
        ({"messages": [{"content": "x"}]}, openai.BadRequestError, None, None),
        ({"model": "absent"}, openai.NotFoundError, None, "model_not_found"),
        ({"model": "vectors"}, openai.BadRequestError, None, None),
        ({"model": "linear"}, openai.BadRequestError, None, None),
        (
            {"model": "short", "messages": MESSAGES * 99},
            openai.BadRequestError,
            None,
            "context_length_exceeded",
        ),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_errors(client, changes, kind, param, code, stream):
    with pytest.raises(kind) as caught:
        client.chat.completions.create(
            **{"model": "chat", "messages": MESSAGES} | changes, stream=stream
        )
    assert (caught.value.param, caught.value.code) == (param, code)
    assert (param or "") in caught.value.body["message"]


def test_errors_of_keys_and_of_embeddings(server, client):
    with pytest.raises(openai.AuthenticationError, match="not known") as caught:
        connect(server, "guess").models.list()
    assert caught.value.code == "invalid_api_key"
    for changes, cause in [
        ({"input": [[1, 2]]}, "token ids"),
        ({"dimensions": 3}, "model's own, 16"),
        ({"model": "scores"}, "may be for a Reranker"),
        ({"extra_body": {"truncate": False}}, "the model's length is 48"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause) as caught:
            client.embeddings.create(**{"model": "vectors", "input": TEXTS} | changes)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.InternalServerError, match="leads out of the folder"):
        client.embeddings.create(model="leak", input="a")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_generation(server, stream):
    def ended():
        events = server.events("generation.ended")
        return [event["reason"] for event in events if event.get("request_id") == name]

    def is_generating():
        text = httpx2.get(f"http://{server.address}/metrics", headers=headers).text
        return 'manylane_tenant_pending{tenant="one"} 1.0' in text

    name, connection = f"leaves-{stream}", http.client.HTTPConnection(server.address, timeout=60)
    request = {"model": "chat", "messages": MESSAGES, "ignore_eos": True, "stream": stream}
    headers = {"x-api-key": "one-key", "x-request-id": name}
    connection.request("POST", "/v1/chat/completions", json.dumps(request), headers)
    if stream:
        with connection.getresponse() as response:
            assert response.readline().startswith(b"data: ")
    else:
        wait_for(is_generating)
    connection.close()
    assert wait_for(ended) == ["abandoned"]
