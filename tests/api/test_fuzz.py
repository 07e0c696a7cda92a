"""Fuzzes each POST route with bodies that schemathesis generates from the server's own OpenAPI document."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.clients import post

pytestmark = pytest.mark.slow

# Every route accepts this body, but for the two in which `prompt` means a stored template, or excludes `messages`.
VALID = {"messages": [{"role": "user", "content": "a"}], "prompt": "a", "tokens": [9], "max_tokens": 8}
VALID |= {"input": "a", "max_output_tokens": 8}
WITHOUT_PROMPT = ("/v1/responses", "/tokenize")
PATHS = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/tokenize", "/detokenize"]


@pytest.mark.parametrize("path", PATHS)
def test_no_body_causes_a_500(scripted_server, path):
    import schemathesis  # here, because it is slow to import

    server = scripted_server("qwen3.5")
    operation = schemathesis.openapi.from_url(f"{server.url}/openapi.json")[path]["POST"]
    statuses = set()
    valid = {name: value for name, value in VALID.items() if name != "prompt" or path not in WITHOUT_PROMPT}

    @settings(max_examples=30, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(case=st.one_of(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode))
    def fuzz(case):
        statuses.add(case.call().status_code)
        # A random body is usually refused at its first bad field, so each field is also tried in a valid body.
        if isinstance(case.body, dict):
            for name, value in case.body.items():
                statuses.add(post(server, path, valid | {name: value})[0])

    assert post(server, path, valid)[0] == 200
    fuzz()
    assert {200, 400} <= statuses <= {200, 400, 404, 504}
    assert post(server, "/v1/completions", VALID)[0] == 200
