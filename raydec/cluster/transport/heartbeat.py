"""Detects dead peers from the heartbeat counters that they publish in the status store."""


class HeartbeatMonitor:
    """Marks a peer dead after `timeout_polls` polls with no new heartbeat.

    It counts polls, not seconds, so a stall in this process causes no false timeout.
    """

    def __init__(self, timeout_polls: int) -> None:
        self._timeout_polls = timeout_polls
        self._last_heartbeats: dict[str, int] = {}
        self._stale_polls: dict[str, int] = {}  # per peer, the polls since its heartbeat last changed

    def poll(self, heartbeats: dict[str, int]) -> set[str]:
        """Takes each peer's current heartbeat, and returns the peers that have timed out.

        A peer that is left out is forgotten, and one whose heartbeat changes again is no longer timed out.
        """
        self._stale_polls = {
            name: self._stale_polls[name] + 1 if heartbeat == self._last_heartbeats.get(name) else 0
            for name, heartbeat in heartbeats.items()
        }
        self._last_heartbeats = dict(heartbeats)
        return {name for name, num_polls in self._stale_polls.items() if num_polls >= self._timeout_polls}
