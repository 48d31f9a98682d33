"""Every option of `lorakeet serve`. Each is also a LORAKEET_* environment variable."""

from pathlib import Path
from typing import Literal

from pydantic import ByteSize, Field
from pydantic_settings import BaseSettings, SettingsConfigDict


class EngineSettings(BaseSettings):
    """The options that the engine process is given."""

    model_config = SettingsConfigDict(env_prefix="LORAKEET_", frozen=True)

    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="The type of the weights, adapters and KV cache."
    )
    quantize: Literal["int8"] | None = Field(None, description="Hold the base weights in 8 bits (CPU only).")
    kernels: Literal["auto", "reference", "triton"] = Field(
        "auto", description="auto takes the tuned kernels; reference is plain torch, slow and easy to debug."
    )
    threads: int | None = Field(None, ge=1, description="CPU threads. Default: the cores that this process may use.")
    max_context: int | None = Field(None, ge=2, description="Tokens a request may span. Default: the model's limit.")
    max_batch: int | None = Field(None, ge=1, description="Requests in one step. Default: 256 on a GPU, 64 on a CPU.")
    max_step_tokens: int | None = Field(
        None, ge=1, description="Tokens in one step. Default: 4,096 on a GPU, 384 on a CPU."
    )
    memory_share: float = Field(0.9, gt=0, le=1, description="The most of a GPU's memory to take.")
    kv_memory: ByteSize | None = Field(None, gt=0, description="Size of the KV cache, such as 4GiB.")
    adapter_memory: ByteSize | None = Field(None, gt=0, description="Room for adapters on the device.")
    host_adapter_memory: ByteSize = Field(ByteSize(4 << 30), description="Host memory that caches a GPU's adapters.")


class Settings(EngineSettings):
    model: str = Field("openai-community/gpt2", description="A hub name or a folder.")
    tokenizer: str | None = Field(None, description="A hub name or a folder, for a model that has no tokenizer.")
    served_name: str | None = Field(None, description="The base model's name in /v1. Default: the --model value.")
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on.")
    store: str = Field("weights/adapters", description="Where uploads are kept: a folder, or s3://bucket/prefix.")
    preload: Path | None = Field(None, description="A folder of adapter folders to serve read-only.")
