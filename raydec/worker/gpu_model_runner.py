"""Runs a model's steps on a GPU, from CUDA graphs."""

from raydec.core.scheduling.graph_buckets import BUCKETS, bucket_of
from raydec.core.scheduling.step_plan import Segment
from raydec.models.capacity import CacheConfig, pages_for
from raydec.models.decoder import Decoder
from raydec.worker.cuda_graphs import CaptureFunction, GraphRunner
from raydec.worker.model_runner import ModelRunner


class GpuModelRunner(ModelRunner):
    def __init__(
        self, model: Decoder, cache_config: CacheConfig, max_length: int, capture: CaptureFunction | None
    ) -> None:
        super().__init__(model, cache_config)
        capture = None if cache_config.residency else capture  # its pages are chosen by the host, layer by layer
        self.forward = GraphRunner(
            self.forward, model.kernels.device, capture, cache_config.streams, pages_for(max_length)
        )
        self._max_length = max_length

    def warm_up(self, most_tokens: int) -> None:
        """Compiles for every size of step, largest first, and captures those that have a graph. Every rank does so."""
        sizes = {bucket for bucket in BUCKETS if bucket <= bucket_of(most_tokens)} | {most_tokens}
        for tokens in [*sorted(sizes, reverse=True), most_tokens]:  # a capture frees what the largest step took
            # Several streams, since a sequence may not be this long.
            most = min(self.cache_config.step_tokens, self._max_length)
            lengths = [min(most, tokens - done) for done in range(0, tokens, most)][: self.cache_config.streams]
            self.run([Segment("warm-up", [0] * n, 0, [0] * pages_for(n), min(n, 32)) for n in lengths])
