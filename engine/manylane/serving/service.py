"""What the Open Inference Protocol's calls do, whichever transport they came by."""

from __future__ import annotations

import asyncio
import importlib.metadata
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from manylane import Network, Outputs
from manylane.errors import DeadlineError, UsageError
from manylane.serving import descriptions
from manylane.serving.access import configure
from manylane.serving.calls import Call, Desk
from manylane.serving.messages import Message, checked
from manylane.serving.preloading import Preloading
from manylane.serving.protocol import Inference
from manylane.serving.refusals import Refusal
from manylane.serving.repository import Model, Repository
from manylane.serving.sequences import Sequences

_EXTENSIONS = "binary_tensor_data model_configuration model_repository schedule_policy sequence"


@dataclass(frozen=True)
class Settings:
    keys: Path | None
    max_pending: int
    max_body_bytes: int
    preload: Sequence[str]
    access_log: bool
    sequence_idle_seconds: float


class Result(NamedTuple):
    fields: dict[str, str]
    outputs: Outputs
    wanted: Mapping[str, bool]
    """Whether each is to be binary."""


class _ChangeParameters(Message):
    unload_dependents: bool = False
    """Triton's clients always send it. No model here depends on another."""


class _ChangeRequest(Message):
    parameters: _ChangeParameters | None = None


class Service:
    """A `version` that is empty stands for the latest."""

    def __init__(self, repository: Repository, settings: Settings) -> None:
        if not isinstance(most := settings.max_body_bytes, int) or most < 1:
            raise UsageError(f"the limit on a body must be 1 byte or more, not {most!r}")
        if (
            not isinstance(idle := settings.sequence_idle_seconds, int | float)
            or not 0 < idle < 1e9
        ):
            raise UsageError(f"a sequence's idle limit must be a number of seconds, not {idle!r}")
        self.repository, self.runtime, self._settings = repository, repository.runtime, settings
        access = configure(self.runtime, settings.keys, settings.max_pending)
        self.desk = desk = Desk(access, repository.journal, most, settings.access_log)
        self.preloading = Preloading(repository, settings.preload, lambda: desk.access.tenants)
        self.sequences, self.started = Sequences(idle), int(time.time())
        self.metadata = {
            "name": "manylane",
            "version": importlib.metadata.version("manylane"),
            "extensions": [*_EXTENSIONS.split(), "statistics"],
        }

    def is_ready(self) -> bool:
        self.preloading.begin()  # An application that is mounted in another has no lifespan.
        return not self.preloading.waiting

    def reload_keys(self) -> None:
        """Requests that are under way go on as they began."""
        journal, (file, max_pending) = (
            self.desk.journal,
            (self._settings.keys, self._settings.max_pending),
        )
        try:
            if file is None:
                raise UsageError("the server was started without a file of keys")
            self.desk.access = configure(self.runtime, file, max_pending)
        except UsageError as error:
            journal.note("keys_rejected", "warning", error=f"{error}. The old settings stay.")
        else:
            journal.note("keys_reloaded", tenants=len(self.desk.access.tenants))

    async def model_metadata(self, call: Call, name: str, version: str) -> dict[str, Any]:
        """Asking is a use, so it loads the model."""
        return descriptions.metadata(*await self._described(call, name, version))

    async def model_config(self, call: Call, name: str, version: str) -> dict[str, Any]:
        idle_seconds = self.sequences.idle_seconds
        return descriptions.config(*await self._described(call, name, version), idle_seconds)

    async def model_statistics(self, call: Call, name: str, version: str) -> dict[str, Any]:
        """Without a name, of all that have been used."""
        viewer, tallies = call.tenant, self.desk.tally.models
        rows = {key: x for key, x in tallies.items() if viewer.admin or key[0] == viewer.name}
        wanted = sorted({key[1:] for key in rows})
        if name:
            async with self.repository.use(viewer, name) as model:
                model.check_version(version or model.latest)
                wanted = [(name, each) for each in model.sources if version in ("", each)]
        return {"model_stats": descriptions.statistics(wanted, rows)}

    async def index(self, call: Call, only_ready: bool) -> list[dict[str, str]]:
        index = await self.repository.index(call.tenant)
        return [row for row in index if row["state"] == "READY" or not only_ready]

    def check_may_change(self, call: Call) -> None:
        if not call.tenant.admin:
            raise Refusal(HTTPStatus.FORBIDDEN, "only an administrator's key may load or unload")

    async def change(self, call: Call, name: str, request: object, *, loads: bool) -> None:
        self.check_may_change(call)
        checked(_ChangeRequest, request)
        await (self.repository.reload if loads else self.repository.withdraw)(call.tenant, name)

    async def infer(self, call: Call, name: str, version: str, inference: Inference) -> Result:
        call.name(inference.id)
        timeout, loop = inference.timeout, asyncio.get_running_loop()
        start, handle, stage = loop.time(), None, f"{name!r} was loading"
        async with AsyncExitStack() as stack:
            model = await stack.enter_async_context(self.repository.use(call.tenant, name))
            call.model = name, model.check_version(version := version or model.latest)
            try:
                async with asyncio.timeout(timeout):
                    network = await self.repository.load(model, call.tenant.name, version, Network)
                    if inference.sequence:
                        stage = "the sequence's earlier requests ran"
                        turn = self.sequences.turn(network, inference.sequence)
                        handle = await stack.enter_async_context(turn)
            except TimeoutError:
                raise DeadlineError(f"the timeout of {timeout:g} s passed while {stage}") from None
            wanted = inference.select_outputs([info.name for info in network.outputs])
            outputs = await network.infer(
                inference.inputs_for(network.inputs),
                handle=handle,
                priority=inference.priority,
                timeout=None if timeout is None else timeout - (loop.time() - start),
            )
        call.timing, fields = outputs.timing, {"model_name": name, "model_version": version}
        if inference.id is not None:
            fields["id"] = inference.id
        return Result(fields, outputs, wanted)

    async def _described(self, call: Call, name: str, version: str) -> tuple[Model, str, Network]:
        async with self.repository.use(call.tenant, name) as model:
            version = version or model.latest
            network = await self.repository.load(model, call.tenant.name, version, Network)
        return model, version, network
