"""Makes Serve deliver a handle call to the replica that `core.routing.dispatch` has already chosen for it."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from raydec.cluster.ray_internals import back_off_between_attempts


class NamedReplicaRouter(RequestRouter):
    """Routes each handle call to the replica named by its `replica` keyword argument.

    If that replica has just gone, the call goes to any other. That one answers MISDIRECTED without starting the
    request, and the request tracker dispatches it again.
    """

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Returns groups of replicas in order of preference, as Serve expects. There is only ever one group."""
        if pending_request is None:
            return [candidate_replicas]
        back_off_between_attempts(pending_request)
        name = pending_request.kwargs["replica"]
        named = [replica for replica in candidate_replicas if replica.replica_id.unique_id == name]
        return [named or candidate_replicas]
