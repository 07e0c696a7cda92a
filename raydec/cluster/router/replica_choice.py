"""Serve's request router for the replicas. The choice is made earlier, by core.dispatch; this carries it out."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class NamedReplicaRouter(RequestRouter):
    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """If the named replica has just gone, any other hands the request back."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        name = pending_request.kwargs["replica"]
        return [
            [replica for replica in candidate_replicas if replica.replica_id.unique_id == name] or candidate_replicas
        ]
