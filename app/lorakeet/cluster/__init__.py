"""Several engines behind one address, on Ray Serve.

    client -> ingress --- asks Serve for a ticket, naming the adapter ---> router -> replica
                     `--- then relays the HTTP request, with the ticket ------------> the usual server

Serve places, restarts, counts and chooses replicas. Bodies and tokens go over plain HTTP, which has flow control and
hang-ups already, so each replica applies its own keys, limits and cancellation unchanged.
"""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from importlib.util import find_spec

from lorakeet.api.service import Service, open_service
from lorakeet.cluster.local import isolate
from lorakeet.errors import StartupError
from lorakeet.settings import Settings


def opener_for(settings: Settings) -> Callable[[Settings], AbstractAsyncContextManager[Service]]:
    """What starts the service: one engine, or with --replicas a fleet. Only that imports Ray."""
    if settings.replicas is None:
        if settings.ray_address is not None:
            raise StartupError("--ray-address needs --replicas.")
        return open_service
    if find_spec("ray") is None:
        raise StartupError("--replicas needs Ray Serve, which is not installed: pip install 'lorakeet[ray]'")
    if settings.ray_address is None:
        isolate()

    from lorakeet.cluster.fleet import open_fleet

    return open_fleet
