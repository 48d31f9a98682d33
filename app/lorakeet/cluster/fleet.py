"""`lorakeet serve --replicas`: puts the replicas on Ray, and keeps the ingress in this process."""

import asyncio
import logging
import math
import os
import re
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import psutil
import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from lorakeet.api.access import Access
from lorakeet.api.service import Service
from lorakeet.cluster.application import QUIET, replica_deployment, share_admin_key
from lorakeet.cluster.ingress import Ingress
from lorakeet.cluster.local import local_ray
from lorakeet.errors import StartupError
from lorakeet.messages import Ready
from lorakeet.settings import Settings


class Fleet:
    """Stands where a single server has its engine."""

    def __init__(self, ready: Ready, ingress: Ingress) -> None:
        self.ready = ready
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # never: Serve replaces replicas
        self._ingress = ingress

    async def close(self) -> None:
        await self._ingress.close()


@asynccontextmanager
async def open_fleet(settings: Settings) -> AsyncIterator[Service]:
    """Yields once every replica can generate. Until then nothing else needs the event loop, so Ray may block it."""
    if ":" in settings.device:
        raise StartupError("With --replicas, Ray assigns the GPUs. Pass --device cuda, and set CUDA_VISIBLE_DEVICES.")
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)  # Serve resets the level
    access = Access.of(settings)
    settings = share_admin_key(settings, access)
    with local_ray() if settings.ray_address is None else _joined_ray(settings), _deployed(settings) as replicas:
        ingress = Ingress(replicas, settings)
        try:
            yield Service(ingress, Fleet(await replicas.describe.remote(), ingress), access)
        finally:
            await ingress.close()


@contextmanager
def _joined_ray(settings: Settings) -> Iterator[None]:
    if "://" not in settings.store and not Path(settings.store).is_absolute():
        raise StartupError(
            f"The store {settings.store} would be a different folder on each node. With --ray-address, give --store "
            "a bucket, or the absolute path of a folder that all nodes mount."
        )
    try:
        ray.init(settings.ray_address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise StartupError(f"Cannot join the Ray cluster at {settings.ray_address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _deployed(settings: Settings) -> Iterator[DeploymentHandle[Any]]:
    # Named after our port: a restart replaces what a killed server left on a cluster, and nothing else.
    name = f"lorakeet-{socket.gethostname()}-{settings.port or f'pid{os.getpid()}'}"
    settings, resources = _share_out(settings)
    deployment = replica_deployment(settings).options(
        num_replicas=settings.replicas,
        ray_actor_options=resources,
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=2,  # the ingress has drained by then
    )
    serve.start(proxy_location="Disabled", logging_config=QUIET)  # unless the cluster runs Serve already
    try:
        try:
            replicas = serve.run(deployment.bind(settings), name=name, route_prefix=None)
        except RuntimeError as error:
            raise StartupError(_why_failed(name)) from error
        yield replicas
    finally:
        serve.delete(name)


def _why_failed(name: str) -> str:
    """Serve keeps a replica's error only as the text of its traceback."""
    application = serve.status().applications[name]
    report = " ".join([application.message, *(each.message for each in application.deployments.values())])
    cause = re.search(r"StartupError: (.*)", report)
    return cause[1] if cause else f"The replicas did not start. {report}"


def _share_out(settings: Settings) -> tuple[Settings, dict[str, float]]:
    """One replica's options, and what Ray reserves for it: a GPU, or its part of the free cores and of memory."""
    assert settings.replicas is not None
    local = settings.ray_address is None
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if settings.device == "cuda" or (settings.device == "auto" and gpus):
        if local and gpus < settings.replicas:  # a cluster may yet grow
            raise StartupError(f"--replicas {settings.replicas} needs a GPU for each, and this machine has {gpus}.")
        return settings.model_copy(update={"device": "cuda"}), {"num_gpus": 1, "num_cpus": 0}
    nodes = [int(node["Resources"]["CPU"]) for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]]
    per_node = math.ceil(settings.replicas / max(1, len(nodes)))
    cores = min(min(nodes, default=0) // per_node, int(ray.available_resources().get("CPU", 0)) // settings.replicas)
    if local and (physical := psutil.cpu_count(logical=False)):  # Ray counts hyperthreads
        cores = min(cores, physical // per_node)
    cores = settings.threads or cores
    changes = {"device": "cpu", "threads": max(1, cores), "memory_share": settings.memory_share / per_node}
    return settings.model_copy(update=changes), {"num_cpus": 0 if local else cores}
