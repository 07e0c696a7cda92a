"""Prometheus metrics. Names follow vLLM's after the prefix, so that existing dashboards carry over."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

_PREFIX = "raydec:"
_LATENCIES = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_TOKEN_TIMES = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)

# What a replica reports: name -> (help, label). Names ending in _total are counters.
REPLICA_METRICS = {
    "num_requests_running": ("Requests in the engine's batch.", None),
    "num_requests_waiting": ("Requests waiting, in a replica or at a router.", None),
    "kv_cache_usage_perc": ("The share of KV cache pages that requests hold, from 0 to 1.", None),
    "drafter_up": ("1 while the drafter answers.", None),
    "drafter_requests": ("Requests that the drafter holds state for.", None),
    "drafter_gain": ("The speed of a drafter's streams, over what it would be without speculation.", "drafter"),
    "drafter_acceptance": ("The share of a drafter's first greedy drafts that were right, lately.", "drafter"),
    "drafter_suspect": ("1 if it was trained for other weights, or is accepted far less than it was then.", "drafter"),
    "service_seconds": ("Seconds that the replica would spend on one token at full load.", "token"),
    "cold_start_seconds": ("The replica's start, by phase.", "phase"),
    "engine_steps_total": ("Forward passes of the target.", None),
    "engine_seconds_total": ("Time in steps.", "phase"),
    "num_preemptions_total": ("Requests set aside because pages ran out.", None),
    "gate_decisions_total": ("Decode steps of requests, by what the gate decided.", "decision"),
    "drafter_restarts_total": ("Drafters replaced.", None),
}


class RouterMetrics:
    """Counted where streams end up, so that a failover neither drops nor repeats any."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, about, labels, registry=self._registry)

        def histogram(name: str, about: str, buckets: tuple[float, ...] = _LATENCIES) -> Histogram:
            return Histogram(_PREFIX + name, about, buckets=buckets, registry=self._registry)

        waiting = REPLICA_METRICS["num_requests_waiting"][0]
        self.waiting = Gauge(_PREFIX + "num_requests_waiting", waiting, registry=self._registry)
        self.prompt_tokens = counter("prompt_tokens_total", "Prompt tokens of requests that were started.")
        self.generation_tokens = counter("generation_tokens_total", "Tokens generated.")
        self.successes = counter("request_success_total", "Answers completed.", "finished_reason")
        self.failures = counter("request_failure_total", "Requests refused, failed or abandoned.", "reason")
        self.failovers = counter("failovers_total", "Streams resumed after losing their replica.")
        self.prefix_queries = counter("prefix_cache_queries_total", "Prompt tokens looked up in the prefix cache.")
        self.prefix_hits = counter("prefix_cache_hits_total", "Prompt tokens found in the prefix cache.")
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.token_time = histogram(
            "request_time_per_output_token_seconds", "Between a request's tokens.", _TOKEN_TIMES
        )
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self.queue_time = histogram("request_queue_time_seconds", "From arrival to being given a replica.")
        self._drafts = counter("spec_decode_num_drafts_total", "Decode steps that verified a draft.")
        self._drafted = counter("spec_decode_num_draft_tokens_total", "Draft tokens verified.")
        self._accepted = counter("spec_decode_num_accepted_tokens_total", "Draft tokens accepted.")
        self._drafted_at = counter("spec_decode_num_draft_tokens_per_pos_total", "Verified, by position.", "position")
        self._accepted_at = counter(
            "spec_decode_num_accepted_tokens_per_pos_total", "Accepted, by position.", "position"
        )
        self._positions: list[tuple[Counter, Counter]] = []  # looking a label up costs more than counting
        for reason in ("stop", "length"):
            self.successes.labels(reason)
        for reason in ("queue_full", "deadline_exceeded", "no_replica", "replica_lost", "cancelled"):
            self.failures.labels(reason)  # so that the first one is an increase

    def record_drafts(self, drafted: int, accepted: int) -> None:
        self._drafts.inc()
        self._drafted.inc(drafted)
        self._accepted.inc(accepted)
        while len(self._positions) < drafted:
            position = len(self._positions)
            self._positions.append((self._drafted_at.labels(position), self._accepted_at.labels(position)))
        for position, (drafted_here, accepted_here) in enumerate(self._positions[:drafted]):
            drafted_here.inc()
            if position < accepted:
                accepted_here.inc()

    def text(self) -> str:
        lines = generate_latest(self._registry).decode().splitlines(keepends=True)
        return "".join(line for line in lines if "_created" not in line)


@dataclass
class _Families:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def render(routers: Mapping[str, str], replicas: Mapping[str, Mapping[str, float]], states: Mapping[str, int]) -> str:
    """One page for the deployment, from each router's text and each replica's `name` or `name/label` values."""
    families: dict[str, Metric] = {}
    for name, (about, _) in REPLICA_METRICS.items():
        family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(_PREFIX + name, about)
        families[family.name] = family
    for replica, values in replicas.items():
        for key, value in values.items():
            name, _, detail = key.partition("/")
            labels = {"replica": replica} | ({label: detail} if (label := REPLICA_METRICS[name][1]) else {})
            families[_PREFIX + name.removesuffix("_total")].add_sample(_PREFIX + name, labels, value)
    for router, text in routers.items():
        for parsed in text_string_to_metric_families(text):
            merged = families.setdefault(parsed.name, Metric(parsed.name, parsed.documentation, parsed.type))
            for sample in parsed.samples:
                merged.add_sample(sample.name, sample.labels | {"router": router}, sample.value)
    fleet = GaugeMetricFamily(_PREFIX + "replicas", "Replicas, by state.", labels=["state"])
    for state, count in states.items():
        fleet.add_metric([state], count)
    return generate_latest(_Families([*families.values(), fleet])).decode()
