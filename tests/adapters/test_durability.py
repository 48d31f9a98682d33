"""No acknowledged adapter is lost, and no partial one is ever served."""

import asyncio
import errno
import itertools
import multiprocessing
import os
import random
import resource
import tempfile
import time
from pathlib import Path

import pytest

from lorakeet.adapters import storage
from lorakeet.errors import UnavailableError
from support.adapters import edited, expected_logprobs, served_logprobs, upload
from support.catalogs import add, current


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "temporary"


def forbid_links(monkeypatch):
    """As when the store and the temporary folder are on two disks."""

    def refuse(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    monkeypatch.setattr(Path, "hardlink_to", refuse)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_sigkill_at_50_random_moments(open_catalog, plain, version_of, tmp_path, temporary, monkeypatch):
    """Each time, a process replaces `x` and adds new names without pause, and says what it begins and finishes."""
    folders = [edited(plain[0][0], tmp_path / f"alpha-{alpha}", lora_alpha=alpha) for alpha in range(1, 8)]
    versions = [version_of(folder) for folder in folders]

    async def upload_forever(round, pipe):
        if round % 2:
            forbid_links(monkeypatch)
        async with open_catalog() as catalog:
            for step in itertools.count():
                name, choice = "x" if step % 2 else f"n{round}-{step}", (round + step) % len(folders)
                pipe.send((name, versions[choice], False))
                await add(catalog, name, folders[choice])
                pipe.send((name, versions[choice], True))

    async def check(acknowledged, in_flight):
        async with open_catalog() as catalog:
            listed = {item.name: item for item in await catalog.list()}
            name, version = in_flight
            if name in listed and listed[name].version == version:
                acknowledged[name] = version
            assert {name: item.version for name, item in listed.items()} == acknowledged
            for touched in {"x", name} & listed.keys():
                for version in listed[touched].versions:
                    assert await current(catalog, f"{touched}@{version}") == version

    chance, context, acknowledged = random.Random(0), multiprocessing.get_context("fork"), {}
    for round in range(50):
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=lambda *args: asyncio.run(upload_forever(*args)), args=(round, writer))
        process.start()
        writer.close()
        events = [reader.recv() for _ in range(chance.choice([1, 3, 5]))]
        time.sleep(chance.uniform(0, 0.012))
        process.kill()
        process.join()
        try:
            while True:
                events.append(reader.recv())
        except EOFError:
            acknowledged |= {name: version for name, version, finished in events if finished}
        asyncio.run(check(acknowledged, events[-1][:2]))

    async def check_all():
        monkeypatch.setattr(storage, "ABANDONED_SECONDS", -1)
        async with open_catalog() as catalog:
            assert {name: await current(catalog, name) for name in acknowledged} == acknowledged
            await add(catalog, "x", folders[0])

    asyncio.run(check_all())
    assert len(acknowledged) > 25
    assert not list((tmp_path / "store" / "incoming").iterdir())
    assert not list(temporary.iterdir())


@pytest.mark.anyio
async def test_an_upload_is_synced_before_it_is_acknowledged(open_catalog, plain, tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (synced.append(os.fstat(descriptor).st_ino), fsync(descriptor)))
    async with open_catalog() as catalog:
        await add(catalog, "a", plain[0][0])
    (file,) = (tmp_path / "store" / "adapters" / "a").iterdir()
    assert {path.stat().st_ino for path in (file, *file.parents[:4])} <= set(synced)
    assert file.parent.stat().st_ino in synced[synced.index(file.stat().st_ino) :]


@pytest.mark.anyio
async def test_a_store_that_fills_up_at_any_step(open_catalog, plain, tmp_path, monkeypatch):
    """Each call that needs space fails in its turn, until the upload gets through."""
    calls_left = None

    def filling(real):
        def call(*arguments, **options):
            nonlocal calls_left
            if calls_left is not None and (calls_left := calls_left - 1) < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*arguments, **options)

        return call

    forbid_links(monkeypatch)
    for function in ("mkdir", "sendfile", "fsync", "replace"):
        monkeypatch.setattr(os, function, filling(getattr(os, function)))
    async with open_catalog() as catalog:
        old = await add(catalog, "x", plain[0][0])
        for allowed in itertools.count():
            calls_left = allowed
            try:
                new = await add(catalog, "x", plain[1][0])
                break
            except UnavailableError as error:
                assert "No space left on device" in error.message
            finally:
                calls_left = None
            async with open_catalog() as restarted:
                versions = (await restarted.describe("x")).versions
                assert versions[0] == old
                assert [await current(restarted, f"x@{version}") for version in versions] == versions
            assert not list((tmp_path / "store" / "incoming").iterdir())
        assert allowed > 5
        assert await current(catalog, "x") == new


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_real_server_with_no_room_to_write_and_then_killed(base, plain, tmp_path):
    options = ("--store", tmp_path / "store")
    with base.serve(*options) as server:
        assert upload(server.http, "x", plain[0][0]).status_code == 201
        unlimited = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
        response = upload(server.http, "x", plain[1][0])
        assert (response.status_code, "retry-after" in response.headers) == (503, True)
        assert "File too large" in response.json()["error"]["message"]
        assert served_logprobs(server, "x") == expected_logprobs(plain[0][1])
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, unlimited)
        assert upload(server.http, "y", plain[2][0]).status_code == 201
        server.process.kill()
    with base.serve(*options) as server:
        assert served_logprobs(server, "x") == expected_logprobs(plain[0][1])
        assert served_logprobs(server, "y") == expected_logprobs(plain[2][1])
