"""Chooses a request's replica: one that has its adapter, unless those are much busier than the rest.

Serve's own policy stays with a model's replica until that reaches max_ongoing_requests. Ours never does, so one
popular adapter would queue on one GPU while the others stood idle.
"""

import random
from typing import Any

from ray.serve.request_router import MultiplexMixin, PendingRequest, RequestRouter, RunningReplica

# A replica may have this many times the open requests of the idlest one, and this many more.
LOAD_RATIO, LOAD_MARGIN = 1.25, 8


class AdapterRouter(MultiplexMixin, RequestRouter):
    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Groups in order of preference. Serve takes the shortest queue of the first group that answers."""
        replicas = random.sample(candidate_replicas, len(candidate_replicas))  # of equals, it takes the first
        if pending_request is None:
            return [replicas]
        pending_request.routing_context.should_backoff = True  # if none answers
        if not (hint := pending_request.metadata.multiplexed_model_id):
            return [replicas]
        loads = [self.replica_queue_len_cache.get(replica.replica_id) or 0 for replica in replicas]
        limit = LOAD_RATIO * min(loads) + LOAD_MARGIN
        calm = [replica for replica, load in zip(replicas, loads, strict=True) if load <= limit]
        return [*self.rank_replicas_via_multiplex(calm, hint), replicas]

    def on_request_routed(self, pending_request: PendingRequest, *_: Any, **__: Any) -> None:
        # Serve indexes requests by model id, and drops the finished ones only during this look-up.
        self._get_pending_request_matching_multiplexed_model_id(pending_request.metadata)
