"""A FastAPI application in which two tenants share one sentence encoder and the cores.

Searches stay quick while the indexer floods the machine.

    pip install ".[hub]" fastapi uvicorn    # in a clone
    uvicorn --app-dir examples fastapi_app:app
    curl localhost:8000/search --json '{"text": "How do I reset my password?"}'
    curl localhost:8000/index --json '{"texts": ["Resetting a password", "Opening hours"]}'

It downloads MiniLM, unless `ENCODER` names the folder of another encoder.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, FastAPI, Request
from fastapi.responses import JSONResponse

import manylane as ml
from manylane.text import Embedder

ENCODER = os.environ.get("ENCODER", "hf://Xenova/all-MiniLM-L6-v2")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with ml.Runtime() as runtime:
        runtime.set_tenant("search", weight=3, max_pending=64)
        runtime.set_tenant("indexer", weight=1, max_pending=8)
        app.state.embedder = await Embedder.load(runtime, ENCODER)
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/search")
async def search(text: Annotated[str, Body(embed=True)]) -> list[float]:
    return (await app.state.embedder.embed([text], tenant="search", timeout=2))[0].tolist()


@app.post("/index")
async def index(texts: Annotated[list[str], Body(embed=True, max_length=256)]) -> list[list[float]]:
    return (await app.state.embedder.embed(texts, tenant="indexer")).tolist()


@app.exception_handler(ml.ManylaneError)
async def refuse(request: Request, error: ml.ManylaneError) -> JSONResponse:
    statuses = {ml.InputError: 400, ml.OverloadedError: 429, ml.DeadlineError: 504}
    return JSONResponse({"error": str(error)}, statuses.get(type(error), 500))
