"""Prometheus metrics. After the `raydec:` prefix their names follow vLLM's, so that existing dashboards carry over.

Each router counts its own requests in a `RouterMetrics`. Replicas publish plain numbers in their status. `render`
merges both into the one page that any router serves at `/metrics`.
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.utils import floatToGoString

_PREFIX = "raydec:"
_LATENCY_BUCKETS_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_TOKEN_TIME_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)
# The labels and the buckets of OpenTelemetry's conventions for generative AI servers.
_GEN_AI_LABELS = ("gen_ai_operation_name", "gen_ai_provider_name", "gen_ai_request_model")
_GEN_AI_DURATION_BUCKETS = tuple(0.01 * 2**power for power in range(14))
_GEN_AI_FIRST_TOKEN_BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_GEN_AI_OUTPUT_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)


class _ReplicaMetric(NamedTuple):
    help: str
    label: str | None = None  # the name of the one label that it has besides `replica`


# The metrics that a replica publishes. Those whose names end in _total are counters, and the rest are gauges.
REPLICA_METRICS = {
    "num_requests_running": _ReplicaMetric("Requests in the engine's running batch."),
    "num_requests_waiting": _ReplicaMetric("Requests waiting in a replica's scheduler or in a router's queue."),
    "kv_cache_usage_perc": _ReplicaMetric("Fraction of KV cache pages that requests are using, from 0 to 1."),
    "drafter_up": _ReplicaMetric("1 while the drafter actor is connected, and otherwise 0."),
    "drafter_requests": _ReplicaMetric("Requests that the drafter actor holds state for."),
    "drafter_gain": _ReplicaMetric(
        "Speedup of the streams that use this drafter, over decoding without speculation.", "drafter"
    ),
    "drafter_acceptance": _ReplicaMetric(
        "Recent acceptance rate of this drafter's first draft token, for greedy requests.", "drafter"
    ),
    "drafter_suspect": _ReplicaMetric(
        "1 if this drafter was trained for other weights, or is accepted far less often than in training.", "drafter"
    ),
    "service_seconds": _ReplicaMetric("Estimated seconds per prompt or output token at full load.", "token"),
    "cold_start_seconds": _ReplicaMetric("Seconds that each phase of the replica's start-up took.", "phase"),
    "engine_steps_total": _ReplicaMetric("Engine steps, each of which is one forward pass of the target model."),
    "engine_seconds_total": _ReplicaMetric("Seconds of engine steps spent drafting or in the target model.", "phase"),
    "num_preemptions_total": _ReplicaMetric("Requests preempted because the KV cache was full, or for an urgent one."),
    "gate_decisions_total": _ReplicaMetric(
        "Decode steps of requests, by whether the gate verified all, some or none of a draft.", "decision"
    ),
    "depth_reasons_total": _ReplicaMetric("Decode steps of requests, by what set their draft depth.", "reason"),
    "drafter_restarts_total": _ReplicaMetric("Times that the drafter actor was lost and replaced."),
    "learning_version": _ReplicaMetric("The version of the learnt drafter that the replica runs, or 0 for none yet."),
    "learning_expected_gain": _ReplicaMetric("That version's speedup for one stream, replayed on held-out requests."),
    "learning_expected_acceptance": _ReplicaMetric("Acceptance of that version's first draft token, in that replay."),
    "learning_trainer_up": _ReplicaMetric("1 if the trainer has reported in the last two minutes, and otherwise 0."),
    "learning_requests_total": _ReplicaMetric(
        "Requests that were captured for the trainer, or dropped because it or the disk was behind.", "outcome"
    ),
}

REPLICA_HISTOGRAMS = {
    "inter_token_latency_seconds": "Seconds between two engine steps that gave a request tokens.",
}


class PublishedHistogram:
    """One of REPLICA_HISTOGRAMS, kept as the plain numbers that a replica publishes."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._bounds = (*_TOKEN_TIME_BUCKETS_SECONDS, math.inf)
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self._sum += seconds

    def metrics(self) -> dict[str, float]:
        totals = zip(self._bounds, itertools.accumulate(self._counts), strict=True)
        buckets = {f"{self._name}_bucket/{floatToGoString(bound)}": float(total) for bound, total in totals}
        return buckets | {f"{self._name}_count": sum(self._counts), f"{self._name}_sum": self._sum}


class RouterMetrics:
    """One router's metrics. Tokens are counted here and not on replicas, so a failover loses and repeats none."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()

        def counter(name: str, help_text: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, help_text, labels, registry=self._registry)

        def histogram(name: str, help_text: str, buckets: tuple[float, ...] = _LATENCY_BUCKETS_SECONDS) -> Histogram:
            return Histogram(_PREFIX + name, help_text, buckets=buckets, registry=self._registry)

        waiting_help = REPLICA_METRICS["num_requests_waiting"].help
        self.num_waiting = Gauge(_PREFIX + "num_requests_waiting", waiting_help, registry=self._registry)
        self.prompt_tokens = counter("prompt_tokens_total", "Prompt tokens of requests that reached a first token.")
        self.generation_tokens = counter("generation_tokens_total", "Output tokens generated.")
        self.successes = counter("request_success_total", "Choices that finished, by reason.", "finished_reason")
        self.failures = counter("request_failure_total", "Requests that were refused, failed or cancelled.", "reason")
        self.failovers = counter("failovers_total", "Streams that failed over after losing their replica.")
        self.preemptions = counter("router_preemptions_total", "Streams sent back to the queue to let another in.")
        self._key_requests = counter("key_requests_total", "Requests, by API key and error code.", "key", "outcome")
        self._key_tokens = counter("key_tokens_total", "Tokens of ended requests, by API key.", "key", "token")
        self.prefix_queries = counter("prefix_cache_queries_total", "Prompt tokens looked up in the prefix cache.")
        self.prefix_hits = counter("prefix_cache_hits_total", "Prompt tokens found in the prefix cache.")

        self.time_to_first_token = histogram(
            "time_to_first_token_seconds", "Seconds from a request's arrival to its first token."
        )
        self.time_per_output_token = histogram(
            "request_time_per_output_token_seconds",
            "Mean seconds between a request's output tokens.",
            _TOKEN_TIME_BUCKETS_SECONDS,
        )
        self.latency = histogram("e2e_request_latency_seconds", "Seconds from a request's arrival to its last token.")
        self.queue_time = histogram(
            "request_queue_time_seconds", "Seconds from a request's arrival until it is dispatched to a replica."
        )

        def gen_ai(name: str, help_text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            name = f"gen_ai_server_{name}_seconds"
            return Histogram(name, help_text, (*_GEN_AI_LABELS, *labels), buckets=buckets, registry=self._registry)

        self.gen_ai_duration = gen_ai(
            "request_duration", "Seconds from a request's arrival to its end.", _GEN_AI_DURATION_BUCKETS, "error_type"
        )
        self.gen_ai_first_token = gen_ai(
            "time_to_first_token", "Seconds to a successful request's first token.", _GEN_AI_FIRST_TOKEN_BUCKETS
        )
        self.gen_ai_output_token = gen_ai(
            "time_per_output_token", "Mean seconds between a successful request's tokens.", _GEN_AI_OUTPUT_TOKEN_BUCKETS
        )

        self._drafts = counter("spec_decode_num_drafts_total", "Decode steps of requests that verified a draft.")
        self._draft_tokens = counter("spec_decode_num_draft_tokens_total", "Draft tokens verified.")
        self._accepted_tokens = counter("spec_decode_num_accepted_tokens_total", "Draft tokens accepted.")
        self._draft_tokens_per_position = counter(
            "spec_decode_num_draft_tokens_per_pos_total", "Draft tokens verified, by draft position.", "position"
        )
        self._accepted_tokens_per_position = counter(
            "spec_decode_num_accepted_tokens_per_pos_total", "Draft tokens accepted, by draft position.", "position"
        )
        # The two counters of each draft position. They are cached, as looking up a label costs more than counting.
        self._position_counters: list[tuple[Counter, Counter]] = []

        # Export these series at zero from the start, or Prometheus wouldn't see the first event as an increase.
        for reason in ("stop", "length"):
            self.successes.labels(reason)
        for reason in ("queue_full", "deadline_exceeded", "no_replica", "replica_lost", "cancelled"):
            self.failures.labels(reason)

    def record_usage(self, key_name: str, error: str | None, prompt_tokens: int = 0, output_tokens: int = 0) -> None:
        """Counts a request that has ended or been refused."""
        self._key_requests.labels(key_name, error or "success").inc()
        self._key_tokens.labels(key_name, "prompt").inc(prompt_tokens)
        self._key_tokens.labels(key_name, "output").inc(output_tokens)

    def record_drafts(self, num_drafted: int, num_accepted: int) -> None:
        """Counts one request's draft in one step, of which the first `num_accepted` tokens were accepted."""
        self._drafts.inc()
        self._draft_tokens.inc(num_drafted)
        self._accepted_tokens.inc(num_accepted)
        while len(self._position_counters) < num_drafted:
            position = len(self._position_counters)
            drafted = self._draft_tokens_per_position.labels(position)
            accepted = self._accepted_tokens_per_position.labels(position)
            self._position_counters.append((drafted, accepted))
        for position, (drafted, accepted) in enumerate(self._position_counters[:num_drafted]):
            drafted.inc()
            if position < num_accepted:
                accepted.inc()

    def text(self) -> str:
        """Returns these metrics in Prometheus's text format, without the client library's `_created` series."""
        lines = generate_latest(self._registry).decode().splitlines(keepends=True)
        return "".join(line for line in lines if "_created" not in line.partition("{")[0])


@dataclass
class _FixedCollector:
    """Presents ready-made metric families in the form that `generate_latest` takes."""

    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def render(
    router_pages: Mapping[str, str],
    replica_metrics: Mapping[str, Mapping[str, float]],
    replica_counts: Mapping[str, int],
    model_name: str,
) -> str:
    """Returns the `/metrics` page of the whole deployment, with a `router` or `replica` label on each series.

    `router_pages` has each router's `RouterMetrics.text()`. `replica_metrics` has each replica's values, keyed by a
    name in REPLICA_METRICS, or by `name/label value` for a metric with a label. `replica_counts` is by state.
    """
    families = _replica_families(replica_metrics)
    for router, page in router_pages.items():
        for parsed in text_string_to_metric_families(page):
            family = families.setdefault(parsed.name, Metric(parsed.name, parsed.documentation, parsed.type))
            for sample in parsed.samples:
                family.add_sample(sample.name, sample.labels | {"router": router}, sample.value)
    counts = GaugeMetricFamily(_PREFIX + "replicas", "Replicas, by state.", labels=["state"])
    for state, count in replica_counts.items():
        counts.add_metric([state], count)
    everything = [*families.values(), counts]
    for family in everything:
        for sample in family.samples:
            sample.labels["model_name"] = model_name
    return generate_latest(_FixedCollector(everything)).decode()


def _replica_families(replica_metrics: Mapping[str, Mapping[str, float]]) -> dict[str, Metric]:
    """Returns a family for each of REPLICA_METRICS, by its family name, which for a counter lacks the `_total`."""
    families: dict[str, Metric] = {}
    for name, metric in REPLICA_METRICS.items():
        family_class = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = family_class(_PREFIX + name, metric.help)
        families[family.name] = family
    for name, help_text in REPLICA_HISTOGRAMS.items():
        families[_PREFIX + name] = Metric(_PREFIX + name, help_text, "histogram")
    for replica, values in replica_metrics.items():
        for key, value in values.items():
            name, _, label_value = key.partition("/")
            labels = {"replica": replica}
            if name in REPLICA_METRICS:
                family_name = name.removesuffix("_total")
                label = REPLICA_METRICS[name].label
            else:
                family_name = name.rpartition("_")[0]
                label = "le" if label_value else None
            if label:
                labels[label] = label_value
            families[_PREFIX + family_name].add_sample(_PREFIX + name, labels, value)
    return families
