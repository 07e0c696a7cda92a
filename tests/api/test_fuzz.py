"""schemathesis over the server's own OpenAPI document."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.clients import post

GOOD = {"messages": [{"role": "user", "content": "a"}], "prompt": "a", "tokens": [9], "max_tokens": 8}
_PATHS = ["/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize"]


@pytest.mark.parametrize("path", _PATHS)
def test_no_body_causes_a_500(stage, path):
    server, statuses = stage("qwen3.5"), set()
    operation = schemathesis.openapi.from_url(f"{server.url}/openapi.json")[path]["POST"]

    @settings(max_examples=30, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(case=st.one_of(operation.as_strategy(generation_mode=mode) for mode in GenerationMode))
    def fuzz(case):
        statuses.add(case.call().status_code)
        # A whole random body is mostly refused for its first fault, so each field is also tried in a good one.
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            statuses.add(post(server, path, GOOD | {name: value})[0])

    fuzz()
    assert {200, 400} <= statuses <= {200, 400, 404, 504}
    assert post(server, "/v1/completions", GOOD)[0] == 200
