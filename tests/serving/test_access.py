import contextlib
import hashlib

import pytest

import manylane as ml
from manylane.serving.access import configure
from manylane.serving.refusals import Refusal
from tests.runtime.helpers import linear
from tests.serving.helpers import KEYS


@pytest.fixture
def read(tmp_path):
    def call(content):
        file = tmp_path / "keys.toml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        with ml.Runtime() as runtime:
            return configure(runtime, file, 256), runtime.statistics().tenants

    return call


@pytest.mark.parametrize(
    "content",
    [
        KEYS,
        "\ufeff" + KEYS.replace("\n", "\r\n").rstrip(),
        KEYS.replace('"64 MiB"', "67_108_864").replace("= 3", "= 3.0  # más"),
        KEYS.replace("search-key", "sha256:" + hashlib.sha256(b"search-key").hexdigest().upper()),
    ],
    ids=["plain", "notepad", "numbers", "digest"],
)
def test_the_file_as_people_save_it(read, content):
    access, tenants = read(content)
    search = tenants["search"]
    assert (search.weight, search.max_pending, search.memory_budget) == (3, 2, 64 << 20)
    assert (tenants["ads"].weight, tenants["ads"].max_pending) == (1, 256)
    tenant = access.identify({"authorization": "bearer search-key"})
    assert (tenant.name, tenant.admin) == ("search", False)
    assert [tenant.may_use(name) for name in ("counter", "pair", "linear2")] == [True, False, False]
    assert access.identify({"x-api-key": "ads-next-key"}).name == "ads"


def test_a_digest_is_not_a_key(read):
    digest = hashlib.sha256(b"search-key").hexdigest()
    access, _ = read(KEYS.replace("search-key", f"sha256:{digest}"))
    for key in (digest, f"sha256:{digest}", ""):
        with pytest.raises(Refusal):
            access.identify({"x-api-key": key})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "must begin with the line `version = 1`"),
        (KEYS.replace("version = 1", "version = 2"), "version 2, and this release reads version 1"),
        ("version = 1", "'tenants': Field required"),
        (KEYS.replace("weight", "wieght"), "'tenants.search.wieght' is not a known field.*weight"),
        (KEYS.replace("true", '"no"'), "tenants.operations.admin.*boolean"),
        (KEYS.replace('["search-key"]', '"search-key"'), "tenants.search.keys.*list"),
        (KEYS.replace("= 3", "= nan"), "tenant 'search': weight"),
        (KEYS.replace("= 2", "= 0"), "tenant 'search': max_pending"),
        (KEYS.replace("64 MiB", "lots"), "memory_budget"),
        (KEYS.replace('"64 MiB"', "true"), "memory_budget"),
        (KEYS.replace('"64 MiB"', "inf"), "memory_budget"),
        (KEYS.replace("64 MiB", "1,5 GB"), "memory_budget"),
        (KEYS.replace("ads-key", "search-key"), "'ads': one of its keys is also a key of 'search'"),
        (KEYS.replace("ads-key", "ads-key "), "visible ASCII"),
        (KEYS.replace("ads-key", ""), "visible ASCII"),
        (KEYS.replace("ads-key", "sha256:12"), "64 hexadecimal digits"),
        (KEYS.replace('models = ["linear", "pair"]', ""), "'ads': list its models"),
        (KEYS.replace('"', "“"), "not valid TOML.*line 4"),
        (KEYS.encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named_and_no_key_is_shown(read, content, cause):
    with pytest.raises(ml.UsageError, match=cause) as caught:
        read(content)
    assert "-key" not in str(caught.value).partition("keys.toml")[2]


@pytest.mark.parametrize("strict", ["true", "false"])
def test_a_tenant_can_be_strict(tmp_path, strict):
    (file := tmp_path / "keys.toml").write_text(
        KEYS.replace('"64 MiB"', f'"400 kB"\nstrict = {strict}')
    )
    with ml.Runtime() as runtime:
        configure(runtime, file, 256)
        with pytest.raises(ml.OverloadedError) if strict == "true" else contextlib.nullcontext():
            runtime.load_blocking(linear(), tenant="search")
