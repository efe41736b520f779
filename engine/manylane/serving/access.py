"""The file of API keys: who a request's tenant is, and what that tenant may do."""

from __future__ import annotations

import hashlib
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from manylane import Runtime
from manylane.errors import UsageError
from manylane.runtime import options
from manylane.serving.refusals import Refusal, explain
from manylane.serving.sizes import Size

VERSION = 1
_DIGEST_PREFIX = "sha256:"


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    keys: list[str]
    models: list[str] | None = None
    admin: bool = False
    weight: float = 1
    max_pending: int | None = None
    memory_budget: Size | None = None
    strict: bool = False


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    version: int
    tenants: dict[str, _Entry] = Field(min_length=1)


@dataclass(frozen=True, eq=False)
class Tenant:
    name: str
    max_pending: int
    models: tuple[str, ...] = ("*",)
    admin: bool = True

    def may_use(self, model: str) -> bool:
        return any(matches(model, each) for each in self.models)


@dataclass(frozen=True)
class Access:
    """Without keys, everyone is the one tenant in `tenants`."""

    tenants: list[Tenant]
    by_digest: dict[str, Tenant] | None = field(default=None, repr=False)

    def identify(self, headers: Mapping[str, str]) -> Tenant:
        if self.by_digest is None:
            return self.tenants[0]
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            key = headers.get("x-api-key", "")
        # Digests are compared, so the time that this takes tells nothing about any key.
        if not (key := key.strip()) or not (tenant := self.by_digest.get(_digest(key))):
            advice = "send an API key as 'Authorization: Bearer KEY' or 'X-API-Key: KEY'"
            raise Refusal(HTTPStatus.UNAUTHORIZED, "the API key is not known" if key else advice)
        return tenant


def matches(model: str, pattern: str) -> bool:
    return model == pattern or fnmatchcase(model, pattern)


def configure(runtime: Runtime, file: Path | None, max_pending: int) -> Access:
    """Reads the file, and tells the runtime of its tenants. If it raises, nothing has changed."""
    if file is None:
        runtime.set_tenant("default", max_pending=max_pending)
        return Access([Tenant("default", max_pending)])
    tenants: list[Tenant] = []
    by_digest: dict[str, Tenant] = {}
    entries = _read(file).tenants
    for name, entry in entries.items():
        try:
            tenants.append(tenant := _make_tenant(name, entry, max_pending))
            for digest in map(_stored_digest, entry.keys):
                if (other := by_digest.setdefault(digest, tenant)) is not tenant:
                    raise UsageError(f"one of its keys is also a key of {other.name!r}")
        except UsageError as error:
            raise UsageError(f"{file}: tenant {name!r}: {error}") from None
    for tenant, entry in zip(tenants, entries.values(), strict=True):
        runtime.set_tenant(
            tenant.name,
            weight=entry.weight,
            max_pending=tenant.max_pending,
            memory_budget=entry.memory_budget,
            strict=entry.strict,
        )
    return Access(tenants, by_digest)


def _read(file: Path) -> _File:
    try:
        document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8: save it with that encoding") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not valid TOML: {error}") from None
    if "version" not in document:
        raise UsageError(f"{file} must begin with the line `version = {VERSION}`")
    if document["version"] != VERSION:
        found = document["version"]
        raise UsageError(f"{file} has version {found!r}, and this release reads version {VERSION}")
    try:
        return _File.model_validate(document)
    except ValidationError as error:
        raise UsageError(
            f"{file}: {explain(error)}. Each [tenants.NAME] takes {', '.join(_Entry.model_fields)}"
        ) from None


def _make_tenant(name: str, entry: _Entry, max_pending: int) -> Tenant:
    if entry.models is None and not entry.admin:
        raise UsageError('list its models, or give it all with models = ["*"]')
    if entry.max_pending is not None:
        max_pending = entry.max_pending
    options.check_name("its name", name)
    options.check_weight(entry.weight)
    options.check_count("max_pending", max_pending)
    options.check_budget(entry.memory_budget)
    models = ("*",) if entry.models is None else tuple(entry.models)
    return Tenant(name, max_pending, models, entry.admin)


def _stored_digest(key: str) -> str:
    if key.startswith(_DIGEST_PREFIX):
        digest = key.removeprefix(_DIGEST_PREFIX).lower()
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise UsageError(f"{_DIGEST_PREFIX} must be followed by 64 hexadecimal digits")
        return digest
    if not re.fullmatch("[!-~]+", key):
        raise UsageError("a key travels in a header, so it must be visible ASCII without spaces")
    return _digest(key)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
