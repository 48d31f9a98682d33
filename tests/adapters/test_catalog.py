"""The store and its caches: restarts, several servers, damage and preloading."""

import asyncio
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from lorakeet.adapters.resolve import resolve
from lorakeet.errors import ConflictError, NotFoundError, StartupError
from support.adapters import edited, make_peft
from support.catalogs import SharedStoreTests, add, current, eventually

pytestmark = pytest.mark.anyio
COMMITTED_STORE = Path(__file__).with_name("store-format-1")


def tree(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def stored_file(tmp_path, name):
    (file,) = (tmp_path / "store" / "adapters" / name).iterdir()
    return file


class TestSharedFolder(SharedStoreTests):
    @pytest.fixture
    def outage(self, tmp_path):
        """As when a network disk is not mounted."""
        store, away = tmp_path / "store", tmp_path / "away"
        return lambda down: store.rename(away) if down else away.rename(store)


async def test_a_store_of_format_1_is_read(open_catalog, base, tmp_path):
    """Its adapter `bard` adds 1 to one weight in its first version and 2 in its second; the first is activated."""
    async with open_catalog(store=shutil.copytree(COMMITTED_STORE, tmp_path / "store")) as catalog:
        (bard,) = await catalog.list()
        assert (bard.name, bard.rank, bard.targets, bard.format) == ("bard", 1, ["c_proj"], "peft")
        for selector, change in (("bard", 1), (f"bard@{bard.versions[1]}", 2)):
            adapter = resolve((await catalog.lease(selector)).adapter, base.checkpoint)
            ((name, update),) = adapter.updates.items()
            expected = np.zeros((48, 48))
            expected[3, 5] = change
            assert name == "transformer.h.0.attn.c_proj"
            assert np.array_equal(update.scale * update.up @ update.down, expected)


@pytest.mark.parametrize(("content", "reason"), [('{"format": 2}', "has format 2"), ("", "damaged")])
async def test_another_format_is_refused(open_catalog, tmp_path, content, reason):
    (tmp_path / "format.json").write_text(content)
    with pytest.raises(StartupError, match=reason):
        async with open_catalog(store=tmp_path):
            pass


async def test_a_version_is_forgotten_when_no_name_and_no_lease_holds_it(open_catalog, plain, tmp_path):
    async with open_catalog() as catalog:
        version = await add(catalog, "a", plain[0][0])
        await add(catalog, "b", plain[0][0])
        lease, other = await catalog.lease("a"), await catalog.lease({"a": 1, "b": 2})
        await catalog.delete("a")
        await catalog.delete("b")
        other.release()
        other.release()
        assert (catalog.deleted, Path(lease.adapter[0].path).exists()) == ([], True)
        lease.release()
        assert (catalog.deleted, Path(lease.adapter[0].path).exists()) == ([version], False)
        assert not list((tmp_path / "store" / "adapters").iterdir())


async def test_a_cancelled_or_refused_lease_holds_nothing(open_catalog, plain):
    async with open_catalog() as writer:
        version = await add(writer, "a", plain[0][0])
    async with open_catalog() as catalog:
        await catalog.describe("a")
        leasing = asyncio.create_task(catalog.lease("a"))
        await asyncio.sleep(0)
        leasing.cancel()
        with pytest.raises(NotFoundError):
            await catalog.lease({"a": 1, "missing": 1})
        assert leasing.cancelled()
        await catalog.delete("a")
        assert catalog.deleted == [version]


async def test_equal_blends_are_one_adapter(open_catalog, plain):
    async with open_catalog() as catalog:
        a, b = await add(catalog, "a", plain[0][0]), await add(catalog, "b", plain[1][0])
        first, second = await catalog.lease({"a": 1, "b": 2}), await catalog.lease({"b": 1.5, "a": 1, f"b@{b}": 0.5})
        assert first.adapter == second.adapter
        assert first.label == f"1*a@{a} + 2*b@{b}"


async def test_a_warm_lease_never_waits(open_catalog, plain):
    async with open_catalog() as catalog:
        await add(catalog, "a", plain[0][0])
        await catalog.describe("a")
        with pytest.raises(StopIteration):
            catalog.lease("a").send(None)


@pytest.mark.parametrize(
    "spoil",
    [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data[:100], lambda data: b""],
    ids=["bit", "cut", "empty"],
)
async def test_a_damaged_file_disables_its_adapter_alone(open_catalog, plain, tmp_path, caplog, spoil):
    async with open_catalog() as catalog:
        versions = [await add(catalog, name, folder) for name, (folder, _) in zip("ab", plain, strict=False)]
    stored_file(tmp_path, "a").write_bytes(spoil(stored_file(tmp_path, "a").read_bytes()))
    (tmp_path / "store" / "adapters" / "b" / ".DS_Store").write_text("not ours")
    async with open_catalog() as catalog:
        with pytest.raises(ConflictError, match=r"'a' cannot be served.*damaged.*Upload the adapter again"):
            await catalog.lease("a")
        assert "damaged" in caplog.text
        assert [item.name for item in await catalog.list()] == ["a", "b"]
        assert await current(catalog, "b") == versions[1]
        await add(catalog, "a", plain[0][0])
    async with open_catalog() as catalog:
        assert await current(catalog, "a") == versions[0]


async def test_a_restart_with_another_base_model(open_catalog, base, make_base, plain, tmp_path):
    make_peft(base.model, tmp_path / "head", target_modules=["lm_head"])
    async with open_catalog() as catalog:
        await add(catalog, "plain", plain[0][0])
        await add(catalog, "head", tmp_path / "head")
    for other, name, reason in [
        (make_base("llama"), "plain", "no module transformer.h.0"),
        (make_base("gpt2", n_layer=1), "plain", "no module transformer.h.1"),
        (make_base("gpt2", n_embd=32), "plain", "has the shape"),
        (make_base("gpt2", seed=1), "head", "came with a copy of lm_head.weight"),
    ]:
        async with open_catalog(checkpoint=other.checkpoint) as catalog:
            with pytest.raises(ConflictError, match=f"another base model.*{reason}"):
                await catalog.lease(name)
    async with open_catalog() as catalog:
        assert await current(catalog, "head")


async def test_preloading(open_catalog, base, plain, version_of, tmp_path, caplog):
    preload = tmp_path / "preload"
    shutil.copytree(plain[0][0], preload / "good")
    shutil.copytree(plain[0][0], preload / "bad name")
    shutil.make_archive(preload / "packed" / "adapter", "zip", plain[1][0])
    edited(plain[0][0], preload / "bad", peft_type="IA3")
    before = tree(preload)
    async with open_catalog(preload=preload) as catalog:
        assert [(item.name, item.preloaded) for item in await catalog.list()] == [("good", True), ("packed", True)]
        assert [adapter[0].version for adapter in catalog.preloaded] == [version_of(f) for f, _ in plain[:2]]
        assert len(resolve((await catalog.lease({"good": 1, "packed": 1})).adapter, base.checkpoint).updates) == 8
        with pytest.raises(NotFoundError, match="IA3"):
            await catalog.lease("bad")
        assert "IA3" in caplog.text and "Rename the folder" in caplog.text
        for write in (add(catalog, "good", plain[1][0]), catalog.delete("good"), catalog.activate("good", "0")):
            with pytest.raises(ConflictError, match="read-only"):
                await write
        assert tree(preload) == before
        assert not (tmp_path / "store").exists()

        shutil.copy(plain[1][0] / "adapter_model.safetensors", preload / "good")
        with pytest.raises(ConflictError, match="have changed"):
            resolve((await catalog.lease("good")).adapter, base.checkpoint)


async def test_temporary_files_go_with_their_server(open_catalog, plain, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    async with open_catalog() as first:
        await add(first, "a", plain[0][0])
        async with open_catalog():
            assert Path((await first.lease("a")).adapter[0].path).exists()
        await eventually(lambda: len(list(temporary.iterdir())) == 1)
    assert not list(temporary.iterdir())
