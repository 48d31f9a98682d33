"""Catalogs in the test's own process, and what must hold of any store that servers share, a folder or a bucket."""

import asyncio
import random
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from lorakeet.adapters import names
from lorakeet.adapters.catalog import Catalog
from lorakeet.adapters.files import local_files
from lorakeet.adapters.resolve import resolve
from lorakeet.checkpoint.locate import open_checkpoint
from lorakeet.checkpoint.weights import Checkpoint
from lorakeet.errors import ConflictError, NotFoundError, UnavailableError
from support.adapters import make_peft
from support.models import save_tiny_model
from support.server import running_server

BOUND_SECONDS = 2


@dataclass
class Base:
    model: torch.nn.Module
    folder: Path
    checkpoint: Checkpoint

    def serve(self, *args, env=None):
        """On one thread, which is quicker for so small a model when the test's own oracle runs beside it."""
        return running_server(self.folder, "--dtype", "float32", "--threads", "1", *args, env=env)


def small_base(family, folder, seed=0, **changes):
    """Its vocabulary is smaller than its tokenizer's, so prompts are token ids."""
    model = save_tiny_model(family, folder, seed, **{"vocab_size": 520} | changes)
    return Base(model, folder, open_checkpoint(str(folder))[1])


def plain_adapters(base, folder):
    """Four ordinary adapters, each as its folder and its oracle."""
    return [(folder / str(seed), make_peft(base.model, folder / str(seed), seed)) for seed in range(4)]


@asynccontextmanager
async def opened_catalog(checkpoint, store, preload=None, **options):
    """`catalog.deleted` lists what on_deleted heard."""
    deleted = []
    catalog = await Catalog.open(checkpoint, str(store), preload, 1 << 30, deleted.append, **options)
    catalog.deleted = deleted
    try:
        yield catalog
    finally:
        await catalog.close()


async def add(catalog, name, folder):
    return (await catalog.add(name, list(local_files(folder)))).version


async def current(catalog, selector):
    """The version that a request would get."""
    lease = await catalog.lease(selector)
    lease.release()
    return lease.adapter[0].version


async def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.01)


class SharedStoreTests:
    """Needs the fixtures `open_catalog`, `outage`, `base` and `plain`."""

    async def test_an_upload_is_usable_at_once_on_another_server(self, open_catalog, plain):
        async with open_catalog() as one, open_catalog() as other:
            with pytest.raises(NotFoundError):
                await other.lease("Bard")
            first = await add(one, "Bard", plain[0][0])
            assert await current(other, "Bard") == first
            second = await add(one, "Bard", plain[1][0])
            assert await current(other, f"Bard@{second}") == second
            await add(one, "Bard.2", plain[2][0])
            assert await other.list() == await one.list()
            assert [(item.name, len(item.versions)) for item in await other.list()] == [("Bard", 2), ("Bard.2", 1)]

    async def test_changes_arrive_within_the_bound_and_leases_outlast_them(self, open_catalog, base, plain):
        async with open_catalog() as one, open_catalog() as other:
            old = await add(one, "activated", plain[0][0])
            await add(one, "activated", plain[1][0])
            await add(one, "replaced", plain[1][0])
            doomed = await add(one, "deleted", plain[2][0])
            leases = [await other.lease(name) for name in ("activated", "replaced", "deleted")]
            await one.activate("activated", old)
            new = await add(one, "replaced", plain[3][0])
            await one.delete("deleted")
            await asyncio.sleep(BOUND_SECONDS)
            assert (await current(other, "activated"), await current(other, "replaced")) == (old, new)
            with pytest.raises(NotFoundError):
                await other.lease("deleted")
            for lease in leases:
                assert resolve(lease.adapter, base.checkpoint).updates
                lease.release()
            assert other.deleted == [doomed]

    async def test_concurrent_writers_corrupt_nothing(self, open_catalog, base, plain):
        async def act(catalog, chance):
            for _ in range(20):
                try:
                    action = chance.randrange(7)
                    if action < 3:
                        await add(catalog, "x", chance.choice(plain)[0])
                    elif action == 3:
                        await catalog.delete("x")
                    elif action == 4:
                        await catalog.delete(f"x@{chance.choice((await catalog.describe('x')).versions)}")
                    elif action == 5:
                        await catalog.activate("x", chance.choice((await catalog.describe("x")).versions))
                    lease = await catalog.lease("x")
                except (NotFoundError, ConflictError) as refusal:
                    assert isinstance(refusal, NotFoundError) or "is current" in refusal.message
                else:
                    await asyncio.to_thread(resolve, lease.adapter, base.checkpoint)
                    lease.release()

        async with open_catalog() as one, open_catalog() as other:
            await asyncio.gather(*(act((one, other)[seed % 2], random.Random(seed)) for seed in range(6)))
            added = await asyncio.gather(*(add((one, other)[i % 2], "x", plain[i][0]) for i in range(4)))
            described = await one.describe("x")
            assert described == await other.describe("x")
            assert sorted(described.versions) == sorted(added)
        async with open_catalog() as restarted:
            assert await current(restarted, "x") == described.version
            assert [await current(restarted, f"x@{version}") for version in added] == added
            await restarted.delete("x")
            assert await restarted.list() == []

    async def test_the_local_cache_is_bounded_but_spares_leases(self, open_catalog, base, plain):
        async with open_catalog() as one:
            for index, (folder, _) in enumerate(plain):
                await add(one, str(index), folder)
            size = (await one.describe("0")).size_bytes
        async with open_catalog(cache_bytes=2 * size) as other:
            leases = [await other.lease(str(index)) for index in range(4)]
            files = [Path(lease.adapter[0].path) for lease in leases]
            assert all(file.exists() for file in files)
            for lease in leases[1:]:
                lease.release()
            assert [file.exists() for file in files] == [True, False, False, True]
            assert resolve((await other.lease("1")).adapter, base.checkpoint).updates
            assert other.deleted == []

    async def test_what_is_held_is_served_while_the_store_is_down(self, open_catalog, outage, plain, monkeypatch):
        for constant, seconds in {"REFRESH_SECONDS": 0, "STALE_SECONDS": 0, "LOOK_SECONDS": 3}.items():
            monkeypatch.setattr(names, constant, seconds)
        async with open_catalog() as one, open_catalog() as other:
            held, cold = await add(one, "held", plain[0][0]), await add(one, "cold", plain[1][0])
            await current(other, "held")
            outage(True)
            try:
                assert [await current(other, "held") for _ in range(3)] == [held] * 3
                attempts = (other.lease("cold"), add(other, "new", plain[2][0]), other.delete("held"), other.list())
                failures = await asyncio.gather(*attempts, return_exceptions=True)
                assert [type(failure) for failure in failures] == [UnavailableError] * 4
            finally:
                outage(False)
            assert await current(other, "cold") == cold
            assert other.deleted == []
