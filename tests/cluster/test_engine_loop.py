from raydec import SamplingParams
from raydec.cluster.channel import Inbox, Outbox, new_secret
from raydec.cluster.deployment import Deployment
from raydec.cluster.engine_loop import EngineLoop
from raydec.cluster.messages import Ended, Submit, Tokens
from raydec.core.request import Request
from raydec.core.settings import ServeSettings
from raydec.engine.assemble import build_local_engine
from raydec.engine.prepare import prepare


class Vitals:
    busy_since = None


def test_first_and_last_tokens_go_at_once_and_the_rest_are_merged(tiny, monkeypatch):
    monkeypatch.setattr("raydec.cluster.engine_loop.time.monotonic", lambda: 0.0)  # no timer ever comes due
    blueprint, _ = prepare(ServeSettings(model=tiny(), drafter="none"))
    router, replica = Inbox("127.0.0.1", new_secret(), Tokens), Inbox("127.0.0.1", new_secret(), Ended)
    engine = build_local_engine(blueprint)
    loop = EngineLoop(Deployment("id", blueprint, None), engine, None, Outbox(replica.address), Vitals())
    loop._obey(Submit(Request("a", [5], SamplingParams(seed=0, max_tokens=6)), router.address, False))
    loop._step()
    assert len(router.receive(10)) == 1
    while engine.busy:
        loop._step()
    assert [update.finish_reason for update in router.receive(10)] == [None] * 4 + ["length"]
    assert replica.receive(10).request_id == "a"
