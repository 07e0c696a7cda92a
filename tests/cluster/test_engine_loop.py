from types import SimpleNamespace

import pytest

from raydec import LLM, SamplingParams
from raydec.cluster.deployment import Deployment
from raydec.cluster.replica.engine_loop import EngineLoop
from raydec.cluster.transport.channel import Receiver, Sender, new_secret
from raydec.cluster.transport.messages import Cancel, RequestEnded, RequestUpdates, Submit
from raydec.core.request import EngineRequest
from raydec.core.settings import ServeSettings
from raydec.engine.startup.build import build_local_engine
from raydec.engine.startup.resolve import resolve_config
from raydec.worker.executor import RankExecutor

OPTIONS = SamplingParams(seed=0, max_tokens=6)


class Harness:
    def __init__(self, model, overlap, monkeypatch):
        monkeypatch.setattr(
            "raydec.cluster.replica.token_sender.time.monotonic", lambda: 0.0
        )  # no timer ever comes due
        monkeypatch.setattr(Deployment, "overlaps_device", overlap)
        self.resolved, _ = resolve_config(ServeSettings(model=model, drafter="none"))
        self.router, self.replica = (
            Receiver("127.0.0.1", new_secret(), kind) for kind in (RequestUpdates, RequestEnded)
        )
        self.engine = build_local_engine(self.resolved)
        self.engine.executor = RankExecutor(self.engine.executor.runner, start_on_submit=overlap)
        deployment = Deployment("id", self.resolved, None)
        self.loop = EngineLoop(deployment, self.engine, None, Sender(self.replica.address), SimpleNamespace())

    def submit(self, name):
        self.loop._handle_command(
            Submit(
                EngineRequest(name, [5], self.resolved.limits.resolve_sampling([5], OPTIONS)),
                self.router.address,
                False,
            )
        )

    def finish(self):
        while self.loop._has_work:
            self.loop._step()


@pytest.mark.parametrize("overlap", [False, True])
def test_first_and_last_tokens_go_at_once_and_the_rest_are_merged(tiny, monkeypatch, overlap):
    expected = LLM(tiny()).generate([5], OPTIONS).tokens
    harness = Harness(tiny(), overlap, monkeypatch)
    harness.submit("a")
    harness.loop._step()
    (first,) = harness.router.receive(10)
    harness.finish()
    rest = harness.router.receive(10)
    assert [update.finish_reason for update in rest] == [None] * 4 + ["length"]
    assert [token for update in (first, *rest) for token in update.tokens] == expected
    assert harness.replica.receive(10).request_id == "a"
    assert harness.loop._stats.report().metrics["engine_steps_total"] == 6


def test_with_a_gpu_a_step_is_recorded_while_the_next_pass_runs(tiny, monkeypatch):
    harness = Harness(tiny(), True, monkeypatch)
    events = []

    def spy(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: events.append(name) or method(*arguments))

    spy(harness.engine.executor.runner, "run")
    spy(harness.engine.executor, "collect")
    spy(harness.loop._stats, "record")
    harness.submit("a")
    harness.finish()
    first, second, later = ["run", "collect", "record"], ["run", "collect"], ["run", "record", "collect"]
    assert events == [*first, *second, *later * 4, "record"]


@pytest.mark.parametrize("steps", [3, 6], ids=["while it runs", "as it ends"])
def test_a_request_is_cancelled_while_its_output_is_deferred_and_ends_once(tiny, monkeypatch, steps):
    harness = Harness(tiny(), True, monkeypatch)
    harness.submit("a")
    for step in range(steps):
        if step == 1:
            harness.submit("b")
        harness.loop._step()
    harness.loop._handle_command(Cancel("a"))
    harness.finish()
    assert [harness.replica.receive(10).request_id for _ in "ab"] == ["a", "b"]
