"""A FastAPI application in which two tenants share one sentence encoder and the cores.

Searches stay quick while the indexer floods the machine.

    pip install ".[hub]" fastapi uvicorn    # in a clone
    uvicorn --app-dir examples fastapi_app:app
    curl localhost:8000/search --json '{"text": "How do I reset my password?"}'
    curl localhost:8000/index --json '{"texts": ["Resetting a password", "Opening hours"]}'

It downloads MiniLM, unless `ENCODER` names a folder with `tokenizer.json` and `onnx/model.onnx`.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import numpy as np
from fastapi import Body, FastAPI, Request
from fastapi.responses import JSONResponse
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import manylane as ml

MAX_TOKENS = 256


def locate(file: str) -> str:
    if folder := os.environ.get("ENCODER"):
        return str(Path(folder, file))
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", file)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with ml.Runtime() as runtime:
        runtime.set_tenant("search", weight=3, max_pending=64)
        runtime.set_tenant("indexer", weight=1, max_pending=1024)
        app.state.tokenizer = Tokenizer.from_file(locate("tokenizer.json")).compile()
        app.state.encoder = await runtime.load(locate("onnx/model.onnx"))
        yield


app = FastAPI(lifespan=lifespan)


async def embed(text: str, tenant: str, timeout: float | None = None) -> list[float]:
    ids = np.array([app.state.tokenizer.encode(text, padding=None).ids[:MAX_TOKENS]], np.int64)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    outputs = await app.state.encoder.infer(inputs, tenant=tenant, timeout=timeout)
    vector = outputs["last_hidden_state"][0].mean(axis=0)
    return (vector / np.linalg.norm(vector)).tolist()


@app.post("/search")
async def search(text: Annotated[str, Body(embed=True)]) -> list[float]:
    return await embed(text, "search", timeout=2)


@app.post("/index")
async def index(texts: Annotated[list[str], Body(embed=True, max_length=256)]) -> list[list[float]]:
    return await asyncio.gather(*(embed(text, "indexer") for text in texts))


@app.exception_handler(ml.ManylaneError)
async def refuse(request: Request, error: ml.ManylaneError) -> JSONResponse:
    statuses = {ml.InputError: 400, ml.OverloadedError: 429, ml.DeadlineError: 504}
    return JSONResponse({"error": str(error)}, statuses.get(type(error), 500))
