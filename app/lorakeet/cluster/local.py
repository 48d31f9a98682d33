"""A Ray of our own, which listens on loopback only and contacts no other machine.

Two of Ray's habits have no switch, so they are patched out. If a release moves either, the patch raises.
"""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from lorakeet.api.access import is_loopback
from lorakeet.errors import StartupError

OBJECT_STORE_BYTES = 80 << 20  # the least that Ray accepts; nothing large goes through it


def isolate() -> None:
    """Call it before Ray is imported, which is when these are read."""
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system: take loopback as the node's address, without probing
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",  # or any user of this machine could run code through Ray's ports
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",  # under `uv run`, Ray would copy the working directory and install again
        RAY_DEDUP_LOGS="0",  # request lines look alike
        RAY_DISABLE_WORKER_LOG_PREFIX="1",
        RAY_worker_niceness="0",  # or any other program would take the CPU from an engine
        GRPC_VERBOSITY="error",
    )
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Serve's controller warns of Ray's own calls


@contextmanager
def local_ray() -> Iterator[None]:
    import ray

    # Not under TMPDIR: the folder holds Unix sockets, whose paths must be short.
    with tempfile.TemporaryDirectory(prefix="lorakeet-ray-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        try:
            _start(folder)
            yield
        finally:
            ray.shutdown(wait_for_processes=True)


def _start(folder: str) -> None:
    from unittest.mock import patch

    import ray
    from ray._private.node import Node

    # With no dashboard and no statistics, this process would still ask each cloud's metadata address.
    with patch.object(Node, "start_api_server"):
        try:
            ray.init(
                "local",
                include_dashboard=False,
                resources={"TPU": 0},  # a detected TPU is looked up in the metadata too
                object_store_memory=OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                _temp_dir=folder,
                _system_config={"enable_metrics_collection": False},
            )
        except Exception as error:  # Ray raises the base class, as when a busy machine misses its 30 s
            raise StartupError(f"Ray did not start. {error}") from error


def keep_replica_local() -> None:
    """Once a replica is made, Serve opens a gRPC port for it on every interface, even on a Ray that is on loopback."""
    from unittest.mock import patch

    import ray
    from ray._common.tls_utils import add_port_to_grpc_server

    if is_loopback(host := ray.util.get_node_ip_address()):
        address = f"[{host}]:0" if ":" in host else f"{host}:0"
        patch(
            "ray.serve._private.replica.add_port_to_grpc_server",
            lambda server, _: add_port_to_grpc_server(server, address),
        ).start()
