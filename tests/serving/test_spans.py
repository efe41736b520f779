import asyncio

import httpx2
import numpy as np
import pytest
import tritonclient.grpc.aio as triton
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import manylane as ml
from manylane.serving.app import assemble
from manylane.serving.grpc.server import start
from manylane.serving.repository import Repository
from manylane.serving.service import Service, Settings
from manylane.text import Embedder
from tests.profiling.helpers import Recorder
from tests.runtime import helpers as models
from tests.runtime.helpers import run_program, until
from tests.serving.helpers import linear_request, write
from tests.text import encoders

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def spans(monkeypatch):
    """Gives the spans that have ended, by name. A provider can be set only once in a process."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return lambda: {span.name: span for span in exporter.get_finished_spans()}


@pytest.fixture
def log():
    return Recorder()


@pytest.fixture
def runtime(log):
    with ml.Runtime(threads=2, logger=log) as runtime:
        yield runtime


def parents(spans):
    names = {span.context.span_id: name for name, span in spans.items()}
    return {name: span.parent and names.get(span.parent.span_id) for name, span in spans.items()}


@pytest.mark.parametrize("profiling", [False, True])
async def test_a_request_is_a_span_under_its_callers(runtime, spans, profiling):
    network = await runtime.load(models.linear(), profiling=profiling)
    with trace.get_tracer("test").start_as_current_span("caller"):
        outputs = await network.infer(models.rows(), tenant="guest")
    found = spans()
    assert parents(found) == {
        "caller": None,
        "manylane.request": "caller",
        "manylane.queue": "manylane.request",
        "manylane.run": "manylane.request",
    } | ({"MatMul": "manylane.run"} if profiling else {})
    request, run = found["manylane.request"], found["manylane.run"]
    assert request.attributes["manylane.tenant"] == "guest" and request.status.is_ok
    assert request.start_time < run.start_time < run.end_time < request.end_time
    assert run.end_time - run.start_time >= round(1e3 * outputs.timing.run_us)


def test_a_failure_is_in_its_span_and_its_event_names_the_trace(runtime, spans, log):
    with pytest.raises(ml.InputError):
        runtime.load_blocking(models.linear()).run(np.ones(3))
    runtime.close()
    span, (event,) = spans()["manylane.request"], log.named("inference.failed")
    assert (span.status.is_ok, span.attributes["error.type"]) == (False, "InputError")
    assert int(event["trace_id"], 16) == span.context.trace_id
    assert not trace.get_current_span().is_recording()


async def test_a_list_of_texts_is_one_request(runtime, spans, tmp_path):
    await (await Embedder.load(runtime, encoders.write(tmp_path))).embed(encoders.TEXTS)
    assert spans().keys() == {"manylane.request", "manylane.queue", "manylane.run"}


@pytest.mark.parametrize("transport", ["http", "grpc"])
async def test_a_trace_crosses_the_server(runtime, spans, log, tmp_path, transport):
    write(tmp_path / "linear.onnx", models.linear())
    service = Service(
        Repository(runtime, tmp_path, {}, {}), Settings(None, 8, 1 << 20, (), True, 60)
    )
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
    if transport == "http":
        app = httpx2.ASGITransport(assemble(service, closes_runtime=False))
        async with httpx2.AsyncClient(transport=app, base_url="http://test") as client:
            await client.post("/v2/models/linear/infer", json=linear_request(), headers=headers)
    else:
        server, port = await start(service, "127.0.0.1", 0, None)
        x = triton.InferInput("x", models.rows().shape, "FP32").set_data_from_numpy(models.rows())
        async with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
            await client.infer("linear", [x], headers=headers)
        await asyncio.wait_for(server.stop(None), 60)
    await until(lambda: log.named("server.access"))
    call = spans()[parents(spans())["manylane.request"]]
    assert (call.kind, call.parent.span_id) == (trace.SpanKind.SERVER, int(PARENT, 16))
    assert {span.context.trace_id for span in spans().values()} == {int(TRACE, 16)}
    assert log.named("server.access")[0]["trace_id"] == TRACE


def test_without_a_tracer_nothing_is_imported():
    run_program("""
        import sys
        from tests.runtime.helpers import linear, rows
        with ml.Runtime() as runtime:
            runtime.load_blocking(linear(), profiling=True).run(rows())
        assert "opentelemetry" not in sys.modules
    """)
