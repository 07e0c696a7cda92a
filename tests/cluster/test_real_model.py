from loadtests.models import GRANITE
from loadtests.server import Server
from tests.clients import client_of

TEXT = "The harbour opens at dawn, and the first boats leave before the market has put up its stalls."


def test_granite_streams_a_speculated_answer_with_the_default_settings():
    messages = [{"role": "user", "content": f"Repeat this sentence exactly: {TEXT}"}]
    call = {"model": GRANITE, "messages": messages, "temperature": 0, "max_tokens": 40}
    with Server(GRANITE) as server:
        create = client_of(server).chat.completions.create
        *chunks, last = create(**call, stream=True, stream_options={"include_usage": True})
        plain = create(**call, extra_body={"speculation": {"max_depth": 0}}).choices[0].message.content
        assert "Loading weights" in server.log()
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == plain
    assert "the first boats" in plain
    assert last.speculation["accepted"] > 0
    assert (server.process.returncode, server.survivors) == (0, [])
