import itertools
from functools import partial

import pytest
import torch

from lorakeet.adapters.convert import convert
from support.catalogs import opened_catalog, plain_adapters, small_base


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def make_base(tmp_path_factory):
    return lambda family, **changes: small_base(family, tmp_path_factory.mktemp(family), **changes)


@pytest.fixture(scope="session")
def base(make_base):
    return make_base("gpt2")


@pytest.fixture(scope="session")
def plain(base, tmp_path_factory):
    return plain_adapters(base, tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="package")
def server(base):
    with base.serve("--max-upload", "16MiB") as running:
        yield running


@pytest.fixture
def version_of(base, tmp_path):
    """Converts a folder or a file for the GPT-2 base."""
    targets = (tmp_path / f"converted-{index}" for index in itertools.count())
    return lambda source, alpha=None: convert(source, next(targets), base.checkpoint, alpha).version


@pytest.fixture
def open_catalog(base, tmp_path):
    """Opens the test's one store, as many times as it likes."""
    return partial(opened_catalog, checkpoint=base.checkpoint, store=tmp_path / "store")


@pytest.fixture
def anyio_backend():
    return "asyncio"
