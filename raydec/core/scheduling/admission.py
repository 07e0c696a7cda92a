"""An engine's waiting sequences: which one is admitted next, and which wait for another to compute their prefix."""

from collections.abc import Iterable

from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.sequence import Sequence
from raydec.core.scheduling.waiting_queue import WaitingQueue


class AdmissionQueue:
    """Holds the sequences that have no pages.

    One whose next uncached pages are about to be computed by a running sequence, its leader, steps out of the queue
    until they have been. So the choices of a request, or prompts that arrive together, compute their prefix once.
    """

    def __init__(self, pool: PagePool) -> None:
        self.sequences: dict[str, Sequence] = {}  # by id, including those that follow a leader
        self.num_tokens = 0
        self._pool = pool
        self._queue = WaitingQueue[Sequence]()
        self._followers: dict[Sequence, dict[Sequence, int]] = {}  # by leader: how many pages each follower shares

    def add(self, sequence: Sequence) -> None:
        """Takes a new sequence, or a preempted one, which gets its old place back."""
        if sequence.queue_position is None:
            num_cached = self._pool.num_cached_pages(sequence.page_table, sequence.tokens) * self._pool.page_size
            num_uncached = len(sequence.tokens) - num_cached
            sequence.queue_position = self._queue.new_position(sequence.request.priority, num_uncached)
        self.sequences[sequence.id] = sequence
        self.num_tokens += len(sequence.tokens)
        self._queue.add(sequence, sequence.queue_position)

    def first(self) -> Sequence | None:
        return next(iter(self._queue), None) if self._queue else None

    def most_urgent(self) -> Sequence | None:
        return self._queue.most_urgent()

    def start(self, sequence: Sequence) -> None:
        """Removes a sequence that has been admitted."""
        self._queue.start(sequence, len(sequence.tokens) - sequence.num_computed)
        self._forget(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if sequence in self._queue:
            self._queue.remove(sequence)
        for followers in self._followers.values():
            followers.pop(sequence, None)
        self._forget(sequence)

    def _forget(self, sequence: Sequence) -> None:
        del self.sequences[sequence.id]
        self.num_tokens -= len(sequence.tokens)

    def follow_a_leader(self, sequence: Sequence, running: Iterable[Sequence]) -> bool:
        """Sets a sequence aside if one in `running` has yet to prefill pages that it needs. Returns whether it did."""
        leaders = [each for each in running if not each.is_decoding]
        if not leaders or sequence.needs_prompt_logprobs:
            return False
        num_cached = self._pool.num_cached_pages(sequence.page_table, sequence.tokens)
        for leader in leaders:
            if num_shared := self._pool.share_upcoming_pages(
                leader.page_table, leader.tokens, sequence.page_table, sequence.tokens, num_cached
            ):
                self._queue.remove(sequence)
                self._followers.setdefault(leader, {})[sequence] = num_shared
                return True
        return False

    def release_followers(self, leader: Sequence, is_leaving: bool = False) -> bool:
        """Queues again the followers whose pages the leader has cached, or all of them. Returns whether any were."""
        followers = self._followers.get(leader)
        if followers is None:
            return False
        num_cached = leader.page_table.num_indexed_pages
        released = [each for each, num_shared in followers.items() if is_leaving or num_shared <= num_cached]
        for follower in released:
            assert follower.queue_position
            del followers[follower]
            self._queue.add(follower, follower.queue_position)
        if not followers:
            del self._followers[leader]
        return bool(released)

    def prefill_urgency(self, sequence: Sequence) -> tuple[int, int]:
        """Returns a running sequence's priority and its tokens left to prefill, or a follower's if those sort first."""
        served = (sequence, *self._followers.get(sequence, ()))
        return min((each.request.priority, len(each.tokens) - sequence.num_computed) for each in served)
