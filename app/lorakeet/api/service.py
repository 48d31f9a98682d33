"""Puts the server together, for uvicorn or any other host of an ASGI application.

The engine takes seconds to import torch and load the model, so it is started first. All else, imports included, is
done while it loads.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from lorakeet.api.access import Access
from lorakeet.engine.client import EngineClient
from lorakeet.errors import StartupError
from lorakeet.messages import Forget, Ready, Start, Warm
from lorakeet.settings import EngineSettings, Settings

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from lorakeet.api.metrics import Metrics
    from lorakeet.text.files import TokenizerFiles

GPT2 = "openai-community/gpt2"


class Backend(Protocol):
    """An engine, or a fleet of them."""

    ready: Ready
    lost: asyncio.Future[str]

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Service:
    app: "ASGIApp"
    engine: Backend  # the host should stop once `engine.lost` is done
    access: Access


@asynccontextmanager
async def open_service(settings: Settings) -> AsyncIterator[Service]:
    """Yields once the engine can generate. Raises StartupError if it cannot."""
    async with AsyncExitStack() as stack:
        engine = EngineClient(lambda stats: metrics.on_stats(stats))
        await engine.spawn()
        stack.push_async_callback(engine.close)

        from lorakeet.api.metrics import Metrics

        metrics = Metrics(name_adapters=settings.api_key is None or settings.public_adapter_names)
        yield await _assemble(settings, engine, metrics, stack)


async def _assemble(settings: Settings, engine: EngineClient, metrics: "Metrics", stack: AsyncExitStack) -> Service:
    from lorakeet.checkpoint.locate import open_checkpoint

    folder, checkpoint = open_checkpoint(settings.model)
    vocab_size = checkpoint.spec.vocab_size
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lorakeet-")))
    files = _find_tokenizer(settings, checkpoint.spec.family, scratch)
    eos_tokens = files.edge_tokens(folder, "eos", vocab_size)
    start = Start(
        settings=settings.model_dump_json(include=set(EngineSettings.model_fields)),
        model_folder=str(folder),
        weight_files=[str(file) for file in checkpoint.files],
        tokenizer_file=str(files.file),
        eos_tokens=eos_tokens,
    )
    loading = asyncio.create_task(engine.start(start))
    stack.callback(loading.cancel)
    await asyncio.sleep(0)  # lets it send the message

    from lorakeet.adapters.catalog import Catalog
    from lorakeet.api.app import build_app
    from lorakeet.api.generator import Generator
    from lorakeet.api.watchdog import Watchdog
    from lorakeet.text.chat import ChatTemplate
    from lorakeet.text.grammar import GrammarCompiler
    from lorakeet.text.tokenizer import Tokenizer

    watchdog, access = Watchdog(engine, settings), Access.of(settings)
    grammars = GrammarCompiler(files.file, eos_tokens, settings.max_schema, settings.schema_timeout)
    stack.push_async_callback(grammars.close)
    catalog = await Catalog.open(
        checkpoint,
        settings.store,
        settings.preload,
        settings.max_upload,
        lambda version: engine.send(Forget(version)),
        settings.store_cache,
    )
    stack.push_async_callback(catalog.close)
    template = _read_template(settings.chat_template) if settings.chat_template else files.chat_template
    generator = Generator(
        settings=settings,
        engine=engine,
        catalog=catalog,
        metrics=metrics,
        tokenizer=Tokenizer(files, vocab_size),
        chat_template=ChatTemplate(template, files) if template else None,
        grammars=grammars,
        vocab_size=vocab_size,
        bos_tokens=files.edge_tokens(folder, "bos", vocab_size) or eos_tokens,
        eos_tokens=eos_tokens,
    )
    app = build_app(generator, access, watchdog)

    await loading
    metrics.max_batch = engine.ready.max_batch
    for adapter in catalog.preloaded:
        engine.send(Warm(adapter))
    stack.callback(asyncio.create_task(watchdog.run()).cancel)
    return Service(app, engine, access)


def _find_tokenizer(settings: Settings, family: str, scratch: Path) -> "TokenizerFiles":
    from lorakeet.checkpoint.locate import fetch
    from lorakeet.text.files import TOKENIZER_FILES, TokenizerFiles, has_tokenizer

    source = settings.tokenizer or settings.model
    folder = fetch(source, TOKENIZER_FILES)
    if not has_tokenizer(folder) and family == "custom_transformer" and settings.tokenizer is None:
        folder = fetch(GPT2, TOKENIZER_FILES)
    if not has_tokenizer(folder):
        raise StartupError(
            f"{source} has neither tokenizer.json nor vocab.json with merges.txt. "
            "Name a hub model or a folder that has with --tokenizer."
        )
    return TokenizerFiles.open(folder, scratch)


def _read_template(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot read the chat template {file}: {error}") from error
