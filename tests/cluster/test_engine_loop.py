from types import SimpleNamespace

import pytest

from raydec import LLM, SamplingParams
from raydec.cluster.deployment import Deployment
from raydec.cluster.replica.engine_loop import EngineLoop
from raydec.cluster.transport.channel import Receiver, Sender, new_secret
from raydec.cluster.transport.messages import Cancel, Ended, Submit, Tokens
from raydec.core.request import EngineRequest
from raydec.core.settings import ServeSettings
from raydec.engine.startup.build import build_local_engine
from raydec.engine.startup.resolve import resolve_config
from raydec.worker.executor import RankExecutor

OPTIONS = SamplingParams(seed=0, max_tokens=6)


class Rig:
    def __init__(self, model, overlap, monkeypatch):
        monkeypatch.setattr("raydec.cluster.replica.engine_loop.time.monotonic", lambda: 0.0)  # no timer ever comes due
        monkeypatch.setattr(Deployment, "overlaps_device", overlap)
        self.resolved, _ = resolve_config(ServeSettings(model=model, drafter="none"))
        self.router, self.replica = (Receiver("127.0.0.1", new_secret(), kind) for kind in (Tokens, Ended))
        self.engine = build_local_engine(self.resolved)
        self.engine.executor = RankExecutor(self.engine.executor.runner, early=overlap)
        deployment = Deployment("id", self.resolved, None)
        self.loop = EngineLoop(deployment, self.engine, None, Sender(self.replica.address), SimpleNamespace())

    def submit(self, name):
        self.loop._obey(
            Submit(
                EngineRequest(name, [5], self.resolved.limits.resolve_sampling([5], OPTIONS)),
                self.router.address,
                False,
            )
        )

    def finish(self):
        while self.engine.busy:
            self.loop._step()


@pytest.mark.parametrize("overlap", [False, True])
def test_first_and_last_tokens_go_at_once_and_the_rest_are_merged(tiny, monkeypatch, overlap):
    expected, rig = LLM(tiny()).generate([5], OPTIONS).tokens, Rig(tiny(), overlap, monkeypatch)
    rig.submit("a")
    rig.loop._step()
    (first,) = rig.router.receive(10)
    rig.finish()
    rest = rig.router.receive(10)
    assert [update.finish_reason for update in rest] == [None] * 4 + ["length"]
    assert [token for update in (first, *rest) for token in update.tokens] == expected
    assert rig.replica.receive(10).request_id == "a"
    assert rig.loop._watch.report().metrics["engine_steps_total"] == 6


def test_with_a_gpu_a_step_is_recorded_while_the_next_pass_runs(tiny, monkeypatch):
    rig, events = Rig(tiny(), True, monkeypatch), []

    def note(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: events.append(name) or method(*arguments))

    note(rig.engine.executor.runner, "run")
    note(rig.engine.executor, "collect")
    note(rig.loop._watch, "record")
    rig.submit("a")
    rig.finish()
    first, second, later = ["run", "collect", "record"], ["run", "collect"], ["run", "record", "collect"]
    assert events == [*first, *second, *later * 4, "record"]


@pytest.mark.parametrize("steps", [3, 6], ids=["while it runs", "as it ends"])
def test_a_request_is_cancelled_before_its_last_step_is_passed_on(tiny, monkeypatch, steps):
    rig = Rig(tiny(), True, monkeypatch)
    rig.submit("a")
    for step in range(steps):
        if step == 1:
            rig.submit("b")
        rig.loop._step()
    rig.loop._obey(Cancel("a"))
    rig.finish()
    assert [rig.replica.receive(10).request_id for _ in "ab"] == ["a", "b"]
