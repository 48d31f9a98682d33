"""Two servers that the tests share: one as it comes, and one with keys and tight limits."""

from types import SimpleNamespace

import openai
import pytest
from transformers import AutoTokenizer

from support.adapters import make_peft
from support.models import save_tiny_model, tiny_model
from support.server import running_server
from support.vocabularies import save_sentencepiece


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A tiny Llama with SmolLM2's tokenizer and template, and its adapters."""
    folder, adapters = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("adapters")
    base = save_tiny_model("llama", folder)
    oracles = {"base": base} | {
        name: make_peft(base, adapters / name, seed) for seed, name in enumerate(["bard", "clerk"])
    }
    return SimpleNamespace(
        folder=folder, adapters=adapters, oracles=oracles, tokenizer=AutoTokenizer.from_pretrained(folder)
    )


@pytest.fixture(scope="session")
def server(models):
    with running_server(models.folder, "--served-name", "base", "--preload", models.adapters) as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """A SentencePiece model with a context so long that a request to fill it does not end during a test."""
    folder, adapters = tmp_path_factory.mktemp("long"), tmp_path_factory.mktemp("long-adapters")
    size = save_sentencepiece(folder)
    model = tiny_model("llama", vocab_size=size + 40, max_position_embeddings=100_000)
    model.save_pretrained(folder)
    make_peft(model, adapters / "secret-project", seed=1)
    endless = {"prompt": "hello", "max_tokens": 99_000, "ignore_eos": True}
    return SimpleNamespace(folder=folder, adapters=adapters, size=size, endless=endless)


@pytest.fixture(scope="session")
def guarded(long_model):
    options = "--served-name base --log-format json --max-batch 16 --max-waiting 2 --max-body 1MiB --max-schema 2KiB"
    options += " --keep-alive 0.05 --client-timeout 2 --max-step-tokens 64 --admin-key admin-secret"
    env = {"LORAKEET_API_KEY": "user-secret"}
    with running_server(long_model.folder, *options.split(), "--preload", long_model.adapters, env=env) as server:
        server.http.headers["Authorization"] = "Bearer user-secret"
        yield server
