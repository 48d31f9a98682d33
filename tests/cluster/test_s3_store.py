"""The store in a bucket of a real S3-compatible server."""

import asyncio
import signal
import uuid
from functools import partial

import pytest

from lorakeet.adapters import names
from lorakeet.adapters.resolve import resolve
from lorakeet.errors import ConflictError, StartupError, UnavailableError
from support.adapters import expected_logprobs, make_peft, served_logprobs, upload
from support.catalogs import SharedStoreTests, add, current, opened_catalog, plain_adapters, small_base
from support.s3 import BUCKET, running_s3
from support.server import wait_until

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def s3():
    with running_s3() as seaweed:
        yield seaweed


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return small_base("gpt2", tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def plain(base, tmp_path_factory):
    return plain_adapters(base, tmp_path_factory.mktemp("plain"))


@pytest.fixture
def store(s3):
    return f"s3://{BUCKET}/stores/{uuid.uuid4().hex}"


@pytest.fixture
def open_catalog(base, store):
    return partial(opened_catalog, checkpoint=base.checkpoint, store=store)


class TestSharedBucket(SharedStoreTests):
    @pytest.fixture
    def outage(self, s3):
        return lambda down: s3.stop_gateway() if down else s3.start_gateway()


async def test_a_store_that_hangs(open_catalog, s3, plain, monkeypatch):
    for constant, seconds in {"REFRESH_SECONDS": 0, "STALE_SECONDS": 0, "LOOK_SECONDS": 2}.items():
        monkeypatch.setattr(names, constant, seconds)
    async with open_catalog() as catalog:
        version = await add(catalog, "held", plain[0][0])
        s3.gateway.send_signal(signal.SIGSTOP)
        try:
            assert await asyncio.gather(*(current(catalog, "held") for _ in range(50))) == [version] * 50
            with pytest.raises(UnavailableError, match="has not answered"):
                await catalog.lease("other")
        finally:
            s3.gateway.send_signal(signal.SIGCONT)


async def test_a_folder_and_a_bucket_hold_the_same_files(open_catalog, s3, store, plain, tmp_path):
    async with open_catalog(store=tmp_path / "store") as local:
        old = await add(local, "Bard", plain[0][0])
        await add(local, "Bard", plain[1][0])
        await local.activate("Bard", old)
        expected = await local.list()
    for path in filter(lambda path: path.is_file(), (tmp_path / "store").rglob("*")):
        s3.filesystem().put_file(str(path), f"{store}/{path.relative_to(tmp_path / 'store')}")
    async with open_catalog() as remote:
        assert await remote.list() == expected
        assert await add(remote, "Bard", plain[0][0]) == old
        await remote.delete("Bard")
    assert s3.filesystem().find(store) == [f"{store.removeprefix('s3://')}/format.json"]


async def test_a_damaged_object(open_catalog, s3, store, plain):
    async with open_catalog() as catalog:
        await add(catalog, "a", plain[0][0])
    (path,) = s3.filesystem().find(f"{store}/adapters")
    s3.filesystem().pipe(path, b"")
    async with open_catalog() as catalog:
        assert "damaged" in (await catalog.describe("a")).error
        with pytest.raises(ConflictError, match="damaged"):
            await catalog.lease("a")


async def test_an_adapter_large_enough_to_go_up_in_parts(open_catalog, tmp_path):
    wide = small_base("gpt2", tmp_path / "wide", vocab_size=600_000)
    make_peft(wide.model, tmp_path / "adapter", modules_to_save=["lm_head"])
    async with open_catalog(checkpoint=wide.checkpoint) as one, open_catalog(checkpoint=wide.checkpoint) as other:
        await add(one, "large", tmp_path / "adapter")
        assert resolve((await other.lease("large")).adapter, wide.checkpoint).updates["lm_head"].weight.nbytes > 110e6


async def test_a_wrong_key_or_bucket_is_named(open_catalog, monkeypatch):
    with pytest.raises(StartupError, match="bucket does not exist"):
        async with open_catalog(store="s3://no-such-bucket/prefix"):
            pass
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StartupError, match=r"Cannot open s3://"):
        async with open_catalog():
            pass


def test_two_real_servers_share_a_bucket(base, store, s3, plain):
    options = ("--store", store)
    with (
        base.serve(*options, env=s3.environment) as one,
        base.serve(*options, env=s3.environment) as other,
    ):
        assert upload(one.http, "bard", plain[0][0]).status_code == 201
        assert served_logprobs(other, "bard") == served_logprobs(one, "bard") == expected_logprobs(plain[0][1])
        assert upload(other.http, "bard", plain[1][0]).status_code == 201
        other.process.kill()
        wait_until(lambda: served_logprobs(one, "bard") == expected_logprobs(plain[1][1]))
