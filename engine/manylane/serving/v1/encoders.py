"""Embeddings as OpenAI gives them, and rankings as Cohere and Jina do."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveInt
from pydantic_core import to_json
from starlette.requests import Request

from manylane.errors import InputError
from manylane.graph import Array
from manylane.limits import MAX_REQUEST_TEXTS
from manylane.profiling.records import new_id
from manylane.runtime.series import Work
from manylane.serving.answers import Answer, Body
from manylane.serving.calls import Call
from manylane.serving.intake import while_connected
from manylane.serving.messages import FieldError, priority_of
from manylane.serving.pacing import Steps
from manylane.serving.service import Service
from manylane.serving.v1.requests import TextRequest, load, read
from manylane.text import Embedder, Reranker

_SLICE_BYTES = 48 << 10


class _EmbeddingRequest(TextRequest):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    truncate: bool = True


class _RerankRequest(TextRequest):
    idle: ClassVar[dict[str, tuple[Any, ...]]] = {
        "max_chunks_per_doc": (1,),
        "max_tokens_per_doc": (),
        "rank_fields": (["text"],),
        "return_embeddings": (False,),
    }

    query: str
    documents: list[Any] = Field(max_length=MAX_REQUEST_TEXTS)
    top_n: PositiveInt | None = None
    return_documents: bool = False
    truncate: bool = True


async def embeddings(service: Service, request: Request, call: Call) -> Answer:
    asked = await read(request, call, _EmbeddingRequest)
    texts = [asked.input] if isinstance(asked.input, str) else asked.input
    if not isinstance(texts, list) or not {str}.issuperset(map(type, texts)):
        why = "a client's token ids are those of another model"
        raise FieldError("input", f"'input' must be a string or a list of strings: {why}")
    if len(texts) > MAX_REQUEST_TEXTS:
        raise FieldError("input", f"'input' is past the limit of {MAX_REQUEST_TEXTS:,} texts")
    embedder = await load(service, call, asked.model, Embedder)
    work = embedder._work(texts, asked.truncate)
    if asked.dimensions not in (None, width := work.vectors.shape[1]):
        raise FieldError("dimensions", f"'dimensions' must be the model's own, {width}")
    await _run(request, call, embedder, work, asked)
    write: Any = _in_base64 if asked.encoding_format == "base64" else np.ndarray.tolist
    data = (
        {"object": "embedding", "index": index, "embedding": write(vector)}
        for index, vector in enumerate(work.vectors)
    )
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), work.feeds.tokens)
    fields = {"object": "list", "model": asked.model, "usage": usage, "data": []}
    return await call.do(_listing(call, fields, data))


async def rerank(service: Service, request: Request, call: Call) -> Answer:
    asked = await read(request, call, _RerankRequest)
    texts: Any = [each.get("text") if isinstance(each, dict) else each for each in asked.documents]
    if not {str}.issuperset(map(type, texts)):
        raise FieldError("documents", "each of 'documents' must be a string, or have a 'text'")
    reranker = await load(service, call, asked.model, Reranker)
    work = reranker._work(asked.query, texts, asked.truncate)
    if work.scores.shape[1:] not in ((), (2,)):
        raise InputError(f"{asked.model!r} has {work.scores.shape[1]} labels, and no one score")
    await _run(request, call, reranker, work, asked)
    logits = work.scores if work.scores.ndim == 1 else work.scores[:, 1] - work.scores[:, 0]
    scores = np.exp(-np.logaddexp(0, -logits.astype(np.float64))).tolist()
    results = (
        {"index": at, "relevance_score": scores[at]}
        | ({"document": {"text": texts[at]}} if asked.return_documents else {})
        for at in np.argsort(-logits, kind="stable")[: asked.top_n].tolist()
    )
    usage = {"total_tokens": work.feeds.tokens}
    fields = {"id": new_id(), "model": asked.model, "usage": usage, "results": []}
    return await call.do(_listing(call, fields, results))


async def _run(
    request: Request, call: Call, model: Embedder | Reranker, work: Work, asked: TextRequest
) -> None:
    running = model.network._run_series(work, None, priority_of(asked.priority), None)
    call.timing = await while_connected(request, running)


def _listing(call: Call, fields: dict[str, Any], items: Iterable[Any]) -> Steps[Answer]:
    """`fields` ends with an empty list, which gets the items."""
    body, since = Body(call.permit.hold_answer), 0
    body.write(to_json(fields)[:-2])
    for index, item in enumerate(items):
        if body.nbytes > since + _SLICE_BYTES or index % 256 == 255:
            since = body.nbytes
            yield
        body.write(b"," * (index > 0) + to_json(item, inf_nan_mode="null"))
    body.write(b"]}")
    return Answer(body)


def _in_base64(vector: Array) -> str:
    return base64.b64encode(vector.tobytes()).decode()
