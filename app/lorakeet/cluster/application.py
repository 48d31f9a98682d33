"""The Serve deployments, and `build`, which a Serve config names to get them behind Serve's own HTTP proxy."""

import os
import secrets
from typing import Any

from pydantic import SecretStr
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from lorakeet.api.access import Access
from lorakeet.cluster.ingress import Ingress
from lorakeet.cluster.local import keep_replica_local
from lorakeet.cluster.replica import Replica
from lorakeet.settings import Settings

UNLIMITED = 100_000  # as max_ongoing_requests. The engine's own queue is the limit, and it refuses with a reason.
QUIET = {"log_level": "WARNING", "enable_access_log": False}  # replicas log their requests themselves


def replica_deployment(settings: Settings) -> serve.Deployment:
    return serve.deployment(
        Replica,
        max_ongoing_requests=UNLIMITED,
        request_router_config={"request_router_class": "lorakeet.cluster.router.AdapterRouter"},
        health_check_period_s=2,
        graceful_shutdown_timeout_s=settings.drain_timeout,
        graceful_shutdown_wait_loop_s=0.2,
        logging_config=QUIET,
    )


def share_admin_key(settings: Settings, access: Access) -> Settings:
    """Or each replica would make its own."""
    return settings.model_copy(update={"admin_key": SecretStr(access.admin_key)}) if access.admin_key else settings


@serve.ingress()
class _HostedIngress:
    def __init__(self, replicas: DeploymentHandle[Any], settings: Settings) -> None:
        keep_replica_local()
        self._replicas, self._settings = replicas, settings

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        return Ingress(self._replicas, self._settings)


def build(args: dict[str, Any]) -> serve.Application:
    """`args` are the options of `lorakeet serve`. Keys come from the environment, because a config is no secret."""
    keys = {name: os.environ.get(f"LORAKEET_{name.upper()}") or None for name in ("api_key", "admin_key")}
    # Where the proxy listens is not known here, so the rules for a public address apply. Nobody could be shown a
    # made key, so with none given, adapters are read-only.
    keys["admin_key"] = keys["admin_key"] or secrets.token_hex(24)
    settings = Settings.model_validate(keys | args | {"host": "0.0.0.0"})
    ingress = serve.deployment(_HostedIngress, name="Ingress", max_ongoing_requests=UNLIMITED, logging_config=QUIET)
    return ingress.bind(replica_deployment(settings).bind(settings), settings)
