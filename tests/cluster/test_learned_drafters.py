"""Drafters in an actor read the states that two stages tap."""

import openai
import pytest

from loadtests.server import Server, wait_for
from raydec import LLM, SamplingParams
from tests.checkpoints import edit_config
from tests.clients import client_of
from tests.drafters import makers
from tests.drafters.test_against_makers import MAKERS
from tests.models.passes import TOKENS

FEW = dict.fromkeys(range(2, 30, 3), 12)  # so that a random drafter is often right


def test_they_draft_as_in_one_process_through_a_restart_and_a_failover(tiny, tmp_path_factory):
    target, block, chain = tiny(**makers.TARGET), *map(tmp_path_factory.mktemp, ("block", "chain"))
    MAKERS["dflash"](block, target), MAKERS["eagle"](chain, target)
    edit_config(block, raydec={"version": 1, "target_fingerprint": "another", "acceptance": [0.1]})
    settings = {"drafter": str(block), "drafters": f"chain={chain}", "depth": 3, "max_batch_tokens": 16}
    with pytest.warns(UserWarning, match="drafter default: it was trained for other weights"):
        llm, options = LLM(target, **settings), SamplingParams(max_tokens=40, temperature=2, seed=1, logit_bias=FEW)
    expected = {name: llm.generate(TOKENS[:50], options, drafter=name) for name in ("default", "chain")}
    assert all(done.speculation.accepted for done in expected.values())

    def ask(name):
        return client_of(server).completions.create(
            model=target, prompt=TOKENS[:50], max_tokens=40, temperature=2, seed=1, logit_bias=FEW,
            extra_body={"speculation": {"drafter": name}},
        )  # fmt: skip

    def check():
        for name, done in expected.items():
            answer = ask(name)
            assert (answer.choices[0].text, answer.speculation["accepted"]) == (done.text, done.speculation.accepted)

    with Server(target, pp=2, **settings) as server:
        check()
        with pytest.raises(openai.BadRequestError, match="these are: default, chain"):
            ask("nobody")
        assert server.metric("drafter_suspect") == 1 and '"drafter_suspect"' in server.log()
        server.signal(pid := server.replicas()[0]["drafters"][0]["pid"])
        wait_for(lambda: [each["pid"] for each in server.replicas()[0]["drafters"]] not in ([], [pid]), "a new drafter")
        wait_for(lambda: ask("chain").speculation["drafted"] == expected["chain"].speculation.drafted, "its drafts")
        check()
        server.signal(server.replicas()[0]["ranks"][0]["pid"])
        check()
