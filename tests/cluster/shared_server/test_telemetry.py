from loadtests.server import wait_for
from raydec.core.timeline import MAX_WINDOWS
from tests.clients import new_trace

ACCEPTED = "spec_decode_num_accepted_tokens_total"


def test_one_trace_crosses_router_replica_and_drafter(server, client, collector):
    trace_id, headers = new_trace()
    before = server.metric(ACCEPTED)
    answer = client.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": "a private matter"}],
        max_tokens=600,
        extra_headers=headers,
        extra_body={"ignore_eos": True},
    )

    def named(name):
        return [span for span in collector.trace(trace_id) if span.name == name]

    def total(name, key):
        return sum(span.attributes[f"raydec.{key}"] for span in named(name))

    counts = answer.speculation
    wait_for(lambda: total("verify", "steps") == total("draft", "steps") == counts["steps"], "the engine's spans", 20)
    (root,) = wait_for(lambda: named(f"chat {server.model}"), "the server span")
    spans = collector.trace(trace_id)
    assert root.parent == "ab" * 8
    assert {span.parent for span in spans if span is not root} == {root.id}
    assert root.attributes["gen_ai.usage.output_tokens"] == 600
    assert root.attributes["gen_ai.response.id"] == answer.id
    assert {(span.name.split()[0], span.resource["service.name"]) for span in spans} == {
        ("chat", "raydec-router"),
        ("queue", "raydec-router"),
        ("queue", "raydec-replica"),
        ("prefill", "raydec-replica"),
        ("verify", "raydec-replica"),
        ("draft", "raydec-drafter"),
    }
    assert total("verify", "accepted") == counts["accepted"] == server.metric(ACCEPTED) - before > 400
    assert len(spans) <= 4 + 2 * MAX_WINDOWS
    assert "private" not in str(spans) + server.log()
    (line,) = wait_for(
        lambda: [e for e in server.events("request") if e["request_id"] == answer.id], "the log line", 20
    )
    assert (line["trace_id"], line["output_tokens"]) == (trace_id, 600)


def test_metrics_show_positions_decisions_and_the_cold_start(server, client):
    client.completions.create(model=server.model, prompt="a", max_tokens=40, extra_body={"ignore_eos": True})
    by_position = [server.metric("spec_decode_num_accepted_tokens_per_pos_total", position=str(at)) for at in range(5)]
    assert by_position == sorted(by_position, reverse=True)
    assert (sum(by_position), by_position[4]) == (server.metric(ACCEPTED), 0)
    wait_for(lambda: server.metric("gate_decisions_total", decision="whole"), "the gate's decisions", 20)
    for phase in ("place", "import", "compile", "load", "warm_up"):
        assert server.metric("cold_start_seconds", phase=phase) > 0
