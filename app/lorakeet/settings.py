"""Every option of `lorakeet serve`. Each is also a LORAKEET_* environment variable."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ByteSize, ConfigDict, Field, SecretStr


class EngineSettings(BaseModel):
    """The options that the engine process is given."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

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
        None, ge=1, description="Tokens in one step. Default: 4,096 on a GPU, 512 on a CPU."
    )
    memory_share: float = Field(
        0.9, gt=0, le=1, description="The most to take of the free memory, on a GPU or the host."
    )
    kv_memory: ByteSize | None = Field(None, gt=0, description="Size of the KV cache, such as 4GiB.")
    adapter_memory: ByteSize | None = Field(None, gt=0, description="Room for adapters on the device.")
    host_adapter_memory: ByteSize = Field(ByteSize(4 << 30), description="Host memory that caches a GPU's adapters.")


class Settings(EngineSettings):
    model: str = Field("openai-community/gpt2", description="A hub name or a folder.")
    tokenizer: str | None = Field(None, description="A hub name or a folder, for a model that has no tokenizer.")
    served_name: str | None = Field(None, description="The base model's name in /v1. Default: the --model value.")
    chat_template: Path | None = Field(None, description="A Jinja file to use in place of the model's chat template.")
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 takes a free one.")
    store: str = Field("weights/adapters", description="Where uploads are kept: a folder, or s3://bucket/prefix.")
    store_cache: ByteSize = Field(ByteSize(8 << 30), gt=0, description="Disk for local copies of stored adapters.")
    preload: Path | None = Field(None, description="A folder of adapter folders to serve read-only.")
    replicas: int | None = Field(None, ge=1, description="Run this many engines on Ray Serve (extra: ray).")
    ray_address: str | None = Field(
        None, description="The Ray cluster for --replicas. Default: start one on this machine."
    )
    api_key: SecretStr | None = Field(None, min_length=1, description="The bearer token that requests must carry.")
    admin_key: SecretStr | None = Field(
        None, min_length=1, description="The bearer token for adapter writes. Made at start if one is needed."
    )
    public_adapter_names: bool = Field(False, description="Name the adapters in use in /metrics even with --api-key.")
    log_format: Literal["text", "json"] = Field("text", description="text for a terminal, json for a collector.")
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="info logs every request.")

    max_body: ByteSize = Field(ByteSize(16 << 20), gt=0, description="The largest JSON body.")
    max_upload: ByteSize = Field(ByteSize(2 << 30), gt=0, description="The largest upload, packed or unpacked.")
    max_schema: ByteSize = Field(ByteSize(64 << 10), gt=0, description="The largest schema, regex or set of choices.")
    max_waiting: int = Field(4096, ge=0, description="Requests that may wait behind a full batch.")
    max_choices: int = Field(128, ge=1, description="Answers to one request: n times the number of prompts.")
    max_prompt_logprobs: int = Field(
        1_000_000, ge=1, description="Log-probabilities of prompt tokens in one answer, alternatives included."
    )
    max_stop_strings: int = Field(32, ge=1, description="Stop strings in one request.")
    max_stop_length: int = Field(256, ge=1, description="Characters in one stop string.")
    schema_timeout: float = Field(1, gt=0, description="CPU seconds that compiling a schema may take.")
    keep_alive: float = Field(10, gt=0, description="Seconds between comments on a stream that has nothing to say.")
    client_timeout: float = Field(
        60, gt=0, le=86400, description="Seconds a client may take to send headers or JSON, or to resume reading."
    )
    drain_timeout: float = Field(25, ge=0, description="Seconds that open requests get to finish after SIGTERM.")
    step_timeout: float = Field(300, gt=0, description="Seconds after which an engine still in one step is hung.")
    stall_timeout: float = Field(
        15, gt=0, description="Seconds after which an engine that has work but uses no CPU is hung."
    )
