"""The application, called in this process."""

import asyncio
import gzip
import json
import os
import shutil
import subprocess
from contextlib import AsyncExitStack
from urllib.parse import quote

import httpx2
import pytest
from prometheus_client.openmetrics import parser as openmetrics
from prometheus_client.parser import text_string_to_metric_families
from starlette.applications import Starlette
from starlette.routing import Mount

import manylane as ml
from manylane.serving import (
    allowance,
    calls,
    create_app,
    intake,
    journal,
    pacing,
    preloading,
    repository,
)
from tests.profiling.helpers import Recorder
from tests.runtime import helpers as models
from tests.runtime.helpers import until
from tests.serving.helpers import (
    KEYS,
    accumulator,
    count_request,
    fill,
    is_linear,
    linear_request,
    tensor,
    write,
)

SEARCH, ADS, ADMIN = ({"x-api-key": f"{name}-key"} for name in ("search", "ads", "admin"))


class Client(httpx2.AsyncClient):
    def __init__(self, app, runtime, log=None):
        super().__init__(transport=httpx2.ASGITransport(app), base_url="http://test")
        self.runtime, self.log = runtime, log

    def infer(self, model="linear", key=None, request=None):
        return self.post(f"/v2/models/{model}/infer", json=request or linear_request(), headers=key)

    async def events(self, name, count=1):
        await until(lambda: len(self.log.named(name)) >= count)
        return self.log.named(name)

    def change(self, action, model="linear", key=None):
        return self.post(f"/v2/repository/models/{model}/{action}", headers=key)

    async def index(self, key=None):
        rows = (await self.post("/v2/repository/index", headers=key)).json()
        return {f"{row['name']}/{row['version']}": row["reason"] or row["state"] for row in rows}

    async def occupy(self, key=None, tenant="default"):
        """Starts a run that lasts until its task is cancelled."""
        before = self.runtime.statistics().tenants[tenant].pending
        task = asyncio.create_task(self.infer("counter", key, count_request()))
        await until(lambda: self.runtime.statistics().tenants[tenant].pending > before)
        return task


@pytest.fixture
def folder(tmp_path):
    return fill(tmp_path / "models")


@pytest.fixture
async def connect(folder, tmp_path):
    async def call(keys=False, memory_budget=None, **options):
        (file := tmp_path / "keys.toml").write_text(KEYS)
        runtime = ml.Runtime(threads=2, memory_budget=memory_budget, logger=(log := Recorder()))
        stack.push_async_exit(lambda *_: runtime.__aexit__(None, asyncio.CancelledError(), None))
        app = create_app(folder, runtime=runtime, keys=file if keys else None, **options)
        return await stack.enter_async_context(Client(app, runtime, log))

    async with AsyncExitStack() as stack:
        yield call


def refusal(response):
    return response.status_code, response.json()["error"]


async def test_both_layouts_and_what_people_leave_in_folders(connect, folder):
    for name in ["Mon modèle.ONNX", "twin.onnx", "twin.tflite", "v1.5.onnx", "own/3/net.onnx"]:
        write(folder / name, models.linear(1))
    for name in ["._linear.onnx", "notes.txt", "ranker/config.pbtxt", "ranker/old/model.onnx"]:
        write(folder / name, b"not a model")
    client = await connect()
    assert list(await client.index()) == [
        *("Mon modèle/1", "counter/1", "linear/1", "mixed/1", "own/3", "pair/1"),
        *("ranker/2", "ranker/10", "twin.onnx/1", "twin.tflite/1", "v1.5/1"),
    ]
    assert not client.runtime.networks
    for name in ("Mon modèle", "twin.onnx", "v1.5", "own"):
        assert is_linear(await client.infer(name), 1)
    assert is_linear(await client.infer("ranker"), 10)
    assert is_linear(await client.infer("ranker/versions/2"), 2)
    assert refusal(await client.infer("ranker/versions/3")) == (
        404,
        "model 'ranker' has no version '3': it has 2, 10",
    )


async def test_any_file_name_is_served(connect, folder):
    names = {name: name for name in ["a:b", "a\\b", "50% #1?", "広い\u3000名前", "a\nb"]}
    client = await connect()
    for stem, name in (names | {os.fsdecode(b"caf\xe9"): "caf\\xe9"}).items():
        write(folder / f"{stem}.onnx", models.linear(1))
        assert f"{name}/1" in await client.index()
        assert is_linear(await client.infer(quote(name)), 1)
    assert (await client.get("/metrics")).status_code == 200
    write(folder / os.fsdecode(b"b\xe4d.onnx"), b"")
    status, message = refusal(await client.infer(quote("b\\xe4d")))
    assert status == 503 and "is empty" in message and str(folder) not in message
    assert "b\\xe4d/1" in await client.index()


async def test_names_and_links_stay_inside_the_folder(connect, folder, tmp_path):
    write(tmp_path / "outside.onnx", models.linear())
    write(tmp_path / "1" / "model.onnx", models.linear())
    (folder / "link.onnx").symlink_to(tmp_path / "outside.onnx")
    (folder / "parent").symlink_to(tmp_path)
    (folder / "alias.onnx").symlink_to("linear.onnx")
    client = await connect()
    for name in ["%2e%2e", "..%2Foutside", "..%5Coutside", "link", "parent", "a%00", "a" * 5000]:
        assert (await client.infer(name)).status_code == 404
        assert (await client.change("load", name)).status_code == 404
    assert is_linear(await client.infer("alias"))


async def test_first_uses_share_one_load_and_stay_within_the_budget(connect, folder):
    for seed in range(6):
        write(folder / f"m{seed}.onnx", models.linear(seed))
    client = await connect(memory_budget=3 * models.WEIGHT_BYTES)
    for seed in [*range(6), 0]:
        responses = await asyncio.gather(*(client.infer(f"m{seed}") for _ in range(3)))
        assert all(is_linear(response, seed) for response in responses)
    assert len(client.runtime.networks) == 6
    assert client.runtime.statistics().weight_bytes <= 3 * models.WEIGHT_BYTES


async def test_a_bad_file_is_explained_and_tried_again_later(connect, folder, monkeypatch):
    monkeypatch.setattr(repository, "RETRY_SECONDS", 0.01)
    write(folder / "bad.onnx", b"<!DOCTYPE html><html></html>")
    client = await connect()
    status, message = refusal(await client.infer("bad"))
    assert status == 503 and "HTML" in message and str(folder) not in message
    write(folder / "bad.onnx", models.linear())
    await asyncio.sleep(0.05)
    assert is_linear(await client.infer("bad"))


async def test_load_switches_every_tenant_or_none(connect, folder):
    client = await connect(keys=True)
    assert is_linear(await client.infer(key=SEARCH))
    write(folder / "linear.onnx", b"")
    assert (await client.change("load", key=ADMIN)).status_code == 503
    assert is_linear(await client.infer(key=SEARCH))
    write(folder / "linear.onnx", models.linear(5))
    assert (await client.change("load", key=ADMIN)).status_code == 200
    assert {each.properties.tenant for each in client.runtime.networks} == {"search", "operations"}
    assert is_linear(await client.infer(key=SEARCH), 5)
    assert len(client.runtime.networks) == 2


async def test_unload_drains_and_lasts_until_load(connect):
    client = await connect()
    running = await client.occupy()
    unloading = asyncio.create_task(client.change("unload", "counter"))
    while (await client.index())["counter/1"] != "unloaded":
        assert not unloading.done()
    assert (await client.infer("counter", None, count_request(3))).status_code == 503
    assert not running.done() and not unloading.done()
    running.cancel()
    assert (await unloading).status_code == 200 and not client.runtime.networks
    await client.change("load", "counter")
    assert (await client.index())["counter/1"] == "READY"


async def test_no_request_fails_during_reloads(connect):
    client = await connect()

    async def ask():
        return all([is_linear(await client.infer()) for _ in range(30)])

    asking = asyncio.gather(ask(), ask(), ask())
    while not asking.done():
        assert (await client.change("load")).status_code == 200
    assert all(await asking) and len(client.runtime.networks) == 1


async def test_the_key_alone_decides_what_a_tenant_sees(connect, folder):
    client = await connect(keys=True)
    for key in (None, {"x-api-key": "guess"}):
        for path in ("/v2", "/metrics", "/v2/models/linear", "/v2/models/linear/ready"):
            assert (await client.get(path, headers=key)).status_code == 401
        assert (await client.infer(key=key)).status_code == 401
    assert (await client.get("/v2/health/ready")).status_code == 200
    assert list(await client.index(ADS)) == ["linear/1", "pair/1"]
    for action in ("load", "unload"):
        assert (await client.change(action, key=SEARCH)).status_code == 403
    assert (await client.get("/v2/models/pair", headers=ADS)).status_code == 200
    hidden = refusal(await client.get("/v2/models/pair", headers=SEARCH))
    (folder / "pair.onnx").unlink()
    await client.change("unload", "pair", ADMIN)
    assert hidden == refusal(await client.get("/v2/models/pair", headers=ADS))
    assert (await client.infer(key=ADS, request=linear_request(tenant="search"))).status_code == 400


async def test_metrics_show_a_tenant_only_itself(connect):
    client = await connect(keys=True)
    for key in (SEARCH, ADS, ADS):
        assert is_linear(await client.infer(key=key))

    async def completed(key):
        text = (await client.get("/metrics", headers=key)).text
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        assert key is ADMIN or {sample.labels.get("tenant") for sample in samples} == {"search"}
        return {
            (sample.labels["tenant"], sample.labels["model"]): sample.value
            for sample in samples
            if sample.name == "manylane_model_runs_total" and "completed" in sample.labels.values()
        }

    assert await completed(SEARCH) == {("search", "linear"): 1}
    assert await completed(ADMIN) == {("search", "linear"): 1, ("ads", "linear"): 2}


async def test_overload_is_refused_unread_and_for_that_tenant_alone(connect):
    async def never_read():
        pytest.fail("the body was read")
        yield b""

    client = await connect(keys=True)
    running = [await client.occupy(SEARCH, "search") for _ in range(2)]
    response = await client.post("/v2/models/linear/infer", content=never_read(), headers=SEARCH)
    assert refusal(response) == (429, "tenant 'search' already has its max_pending of 2 requests")
    assert response.headers["retry-after"] == "1"
    assert is_linear(await client.infer(key=ADS))
    for task in running:
        task.cancel()
    await asyncio.wait(running)
    assert is_linear(await client.infer(key=SEARCH))


async def test_bodies_are_bounded_however_they_come(connect, monkeypatch):
    async def chunks(count, stall=False):
        for _ in range(count):
            yield b" " * 1000
        if stall:
            await asyncio.Event().wait()

    def post(content, encoding="identity"):
        headers = {"content-encoding": encoding}
        return client.post("/v2/models/linear/infer", content=content, headers=headers)

    client = await connect(max_body_bytes=4000)
    too_large = (413, "the body is past the limit of 4,000 bytes")
    assert refusal(await post(b" " * 4001)) == too_large
    assert refusal(await post(chunks(5))) == too_large
    assert refusal(await post(gzip.compress(b" " * 10**6), "gzip")) == too_large
    body = json.dumps(linear_request()).encode().ljust(4000)
    for damaged in (body, gzip.compress(body)[:-1], gzip.compress(body) + b"!"):
        assert (await post(damaged, "gzip")).status_code == 400
    assert (await post(body, "br")).status_code == 415
    monkeypatch.setattr(intake, "UPLOAD_SECONDS", 0.5)
    stalled = await asyncio.gather(*(post(chunks(4, stall=True)) for _ in range(9)))
    assert sorted(response.status_code for response in stalled) == [408] * 8 + [429]
    assert is_linear(await post(body))


async def test_errors_are_json_with_the_cause(connect):
    client = await connect()
    status, message = refusal(await client.infer("pair"))
    assert status == 400 and "unknown input 'x'" in message
    request = linear_request() | {"outputs": [{"name": "z"}]}
    assert refusal(await client.infer(request=request)) == (
        400,
        "unknown output 'z': the model has 'y'",
    )
    assert refusal(await client.get("/v3/models")) == (404, "Not Found: GET /v3/models")
    assert refusal(await client.get("/v2/models/linear/infer"))[0] == 405


async def test_a_timeout_covers_the_load_and_does_not_stop_it(connect):
    client = await connect()
    status, message = refusal(await client.infer(request=linear_request(timeout=1)))
    assert status == 504 and "loading" in message
    await until(lambda: client.runtime.networks)


async def test_it_can_be_mounted_and_closes_only_its_own_runtime(folder):
    app = create_app(folder)
    async with Client(Starlette(routes=[Mount("/ml", app)]), None) as client:
        async with app.router.lifespan_context(app):
            assert is_linear(await client.post("/ml/v2/models/linear/infer", json=linear_request()))
        response = await client.post("/ml/v2/models/linear/infer", json=linear_request())
        assert refusal(response) == (503, "the runtime is closed")
    with pytest.raises(ml.UsageError, match="is not a folder"):
        create_app(folder / "linear.onnx")


@pytest.mark.parametrize("broken", ["library.Ports", "ports.Ports.bind"])
async def test_a_bug_in_a_load_or_a_run_is_logged_and_not_shown(
    connect, monkeypatch, caplog, broken
):
    monkeypatch.setattr(f"manylane.runtime.{broken}", lambda *_: {}["secret"])
    status, message = refusal(await (await connect()).infer())
    assert status == 500 and "internal error" in message and "secret" not in message
    assert "KeyError: 'secret'" in caplog.text


async def test_all_tenants_get_the_same_bytes_until_load(connect, folder):
    client = await connect(keys=True)
    assert is_linear(await client.infer(key=SEARCH))
    write(folder / "linear.onnx", models.linear(5))
    assert is_linear(await client.infer(key=ADS))
    write(folder / "linear.onnx", b"half")
    assert is_linear(await client.infer(key=ADMIN))


async def test_a_request_that_loads_nothing_changes_nothing(connect, folder):
    client = await connect()
    assert (await client.infer("ranker/versions/11")).status_code == 404
    assert (await client.get("/v2/models/ranker/stats")).status_code == 200
    write(folder / "ranker/11/model.onnx", models.linear(11))
    assert is_linear(await client.infer("ranker"), 11)


async def test_readiness_waits_for_all_that_is_preloaded(connect, folder, monkeypatch):
    async def is_ready():
        return (await client.get("/v2/health/ready")).status_code == 200

    for module in (repository, preloading):
        monkeypatch.setattr(module, "RETRY_SECONDS", 0.01)
    write(folder / "late.onnx", b"")
    client = await connect(preload=["l*"])
    assert not await is_ready()
    assert "is empty" in (await client.events("server.load_failed", 2))[0]["error"]
    assert not await is_ready() and (await client.index())["linear/1"] == "READY"
    write(folder / "late.onnx", models.linear())
    await client.events("server.ready")
    assert await is_ready() and client.runtime.statistics().tenants["default"].completed == 2
    with pytest.raises(ml.UsageError, match="no model 'absent' to preload"):
        await connect(preload=["absent"])


async def test_the_log_says_what_is_ignored_refused_and_asked(connect, folder, monkeypatch):
    monkeypatch.setattr(journal, "REFUSALS_PER_SECOND", 2)
    for name in [
        "notes.txt",
        "ranker/old/model.onnx",
        "bare/model.onnx",
        "two/1/a.onnx",
        "two/1/b.onnx",
    ]:
        write(folder / name, b"")
    client = await connect(keys=True, access_log=True)
    for _ in range(2):
        await client.index(ADMIN)
    for _ in range(30):
        await client.infer(key={"x-api-key": "secret-guess"})
    assert is_linear(await client.infer(key=ADS, request=linear_request() | {"id": "r1"}))
    last = (await client.events("server.access", 33))[-1]
    assert [last[key] for key in ("tenant", "model", "request_id")] == ["ads", "linear", "r1"]
    ignored = [event["file"] for event in client.log.named("server.file_ignored")]
    assert sorted(ignored) == ["bare", "notes.txt", "ranker/old", "two/1"]
    refused = client.log.named("server.refused")
    assert len(refused) < 30 and refused[0]["error"] == "the API key is not known"
    assert "secret" not in json.dumps(client.log.events)


async def test_answers_that_wait_to_be_read_are_bounded(connect, monkeypatch):
    async def read_nothing(message):
        stalled.set()
        await asyncio.Event().wait()

    async def receive():
        return messages.pop() if messages else await asyncio.Event().wait()

    monkeypatch.setattr(allowance, "ANSWER_BYTES_HELD", 0)
    monkeypatch.setattr(allowance, "LARGEST_BODIES_HELD", 1)
    body, stalled = json.dumps(linear_request()).encode(), asyncio.Event()
    messages = [{"type": "http.request", "body": body}]
    client = await connect(max_body_bytes=2 * len(body))
    scope = {"type": "http", "method": "POST", "path": "/v2/models/linear/infer", "headers": []}
    unread = asyncio.create_task(client._transport.app(scope, receive, read_nothing))
    await stalled.wait()
    status, message = refusal(await client.infer())
    assert status == 429 and "bytes of answers to read" in message
    unread.cancel()
    await asyncio.wait([unread])
    assert is_linear(await client.infer())


async def test_sequences_belong_to_a_tenant_and_end_when_idle(connect, folder):
    async def add(key, **parameters):
        request = {
            "inputs": [tensor("x", "FP32", [1])],
            "parameters": {"sequence_id": 7} | parameters,
        }
        reply = (await client.infer("linear", key, request)).json()
        return reply.get("error") or reply["outputs"][0]["data"][0]

    write(folder / "linear.onnx", accumulator())
    options = {"lin*": {"state": {"before": "after"}}}
    client = await connect(keys=True, model_options=options, sequence_idle_seconds=1)
    assert await add(ADS, sequence_start=True) == 1
    assert sorted(await asyncio.gather(add(ADS), add(ADS), add(ADS))) == [2, 3, 4]
    assert "needs sequence_start" in await add(SEARCH)
    await until(lambda: not client.runtime.statistics().state_bytes)
    assert "after 1 s idle" in await add(ADS)


async def test_histograms_and_the_format_that_was_asked_for(connect):
    client = await connect()
    for _ in range(3):
        await client.infer()
    plain = await client.get("/metrics")
    assert plain.headers["content-type"].startswith("text/plain; version=0.0.4")
    samples = [s for family in text_string_to_metric_families(plain.text) for s in family.samples]
    values = {s.name: s.value for s in samples if s.labels.get("le", "+Inf") == "+Inf"}
    sums = [values[f"manylane_{part}_duration_seconds_sum"] for part in ("queue", "run", "request")]
    assert values["manylane_run_duration_seconds_bucket"] == 3 and 0 < sums[0] + sums[1] < sums[2]
    assert values["process_resident_memory_bytes"] > 0
    newer = await client.get("/metrics", headers={"accept": "application/openmetrics-text"})
    assert "openmetrics" in newer.headers["content-type"]
    assert len([*openmetrics.text_string_to_metric_families(newer.text)]) > 20
    if promtool := shutil.which("promtool"):
        subprocess.run([promtool, "check", "metrics"], input=plain.content, check=True)


@pytest.mark.parametrize("is_declared", [True, False])
async def test_bodies_that_pile_up_arrive_whole(connect, monkeypatch, is_declared):
    client = await connect()
    body = json.dumps(linear_request()).replace(",", "," + " " * 9000).encode()

    async def pieces():
        for start in range(0, len(body), 70_000):
            yield body[start : start + 70_000]

    monkeypatch.setattr(calls, "_UNPACED_BYTES", -1)
    monkeypatch.setattr(pacing.Pacer, "has_company", lambda _: True)
    headers = {"content-length": str(len(body))} if is_declared else {}
    assert len(body) > 140_000
    posts = [
        client.post("/v2/models/linear/infer", content=pieces(), headers=headers) for _ in "ab"
    ]
    assert all(map(is_linear, await asyncio.gather(*posts)))
