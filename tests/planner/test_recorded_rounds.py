"""Recording a real engine's rounds, and reading them back."""

import json

import pytest

from raydec import SamplingParams
from raydec.core.errors import SetupError
from raydec.core.request import EngineRequest
from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.scheduler import Scheduler
from raydec.core.scheduling.step_plan import SamplerOutput, StepResult
from raydec.core.speculation.gate import FixedGate
from raydec.core.speculation.proposal import COPIED, DraftResult, Proposal
from raydec.engine.engine import Engine
from raydec.planner.simulator.acceptance import read_recording
from raydec.telemetry import rounds
from raydec.worker.verify import coupled

PROMPT, WRONG_AT = [777] * 3, 4  # the answer counts on from its position, and the drafter is wrong at one place
LINE = '{"version":1,"tokens":8,"rounds":[[1,"copied",true,2,[0.9,0.8,0.7,0.6]],[5,"modelled",false,1,[0.5]]]}'


class Counting(FixedGate):
    """A target, a drafter of four tokens, and a gate that verifies only the first of them."""

    def submit(self, plan):
        self.plan = plan

    def publish_states(self):
        pass

    def collect(self):
        draws = self.plan.sampling_inputs
        return StepResult([SamplerOutput(coupled(d.drafts, [*range(1000 + d.position, 1100)]), []) for d in draws])

    def propose(self, draft_requests, timeout):
        places = range(length := len(draft_requests[0].tokens), length + 4)
        tokens = [0 if place == len(PROMPT) + WRONG_AT else 1000 + place for place in places]
        return DraftResult([Proposal(draft_requests[0].request_id, length, COPIED, tokens, [0.5] * 4)])

    def release(self, request_id):
        pass

    def select_drafts(self, decoding, proposals, prefill):
        return {proposal.request_id: proposal.truncated(1) for proposal in proposals}


def record(folder, answers=1):
    recorder, world = rounds.RoundRecorder(str(folder)), Counting(4)
    engine = Engine(Scheduler(PagePool(8, 16), 64, 4), world, world, world)
    for _ in range(answers):
        engine.add(EngineRequest("private-id", PROMPT, SamplingParams(max_tokens=8, seed=0)))
        while engine.busy:
            engine.step()
            recorder.observe(engine.last_step)
        recorder.end("private-id")


def test_drafts_are_judged_past_what_was_verified_and_nothing_else_is_kept(tmp_path):
    record(tmp_path / "new")
    (file,) = (tmp_path / "new").iterdir()
    judged = [[at, "copied", False, right, [0.5] * drafts] for at, right, drafts in ((1, 3, 4), (3, 1, 4), (5, 3, 3))]
    assert json.loads(file.read_text()) == {"version": 1, "tokens": 8, "rounds": judged}
    assert [each.right for each in read_recording(tmp_path / "new").rounds] == [3, 1, 3]


def test_a_full_or_unwritable_record_stops_with_one_warning(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(rounds, "MOST_BYTES", 400)
    record(tmp_path, answers=5)
    (file,) = tmp_path.iterdir()
    assert file.read_text().count("\n") == 2
    record(file / "under a file", answers=2)
    assert [json.loads(line)["event"] for line in capfd.readouterr().err.splitlines()] == ["recording_stopped"] * 2


def test_a_shallower_policy_gets_the_rest_of_a_recorded_draft(tmp_path):
    (path := tmp_path / "rounds.jsonl").write_text(f"{LINE}\r\n\r\n{LINE[:40]}", "utf-8-sig")  # the last was cut short
    offers = read_recording(path).offers(0, 10)
    found = [offer and (offer.right, len(offer.confidences)) for offer in map(offers, range(10))]
    assert found == [None, (2, 4), (1, 3), (0, 2), None, (1, 1), None, None, None, (2, 4)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (LINE.replace('"version":1', '"version":2'), "line 1: it has version 2, and this raydec reads version 1"),
        (f"{LINE}\n{LINE.replace('true,2', 'true,9')}\n", "line 2: it is not an answer"),
        (LINE.replace("0.9", "NaN"), "line 1: it is not an answer"),
        (f"{LINE[:40]}\n{LINE}", "line 1: it is not an answer"),
        ("[]", "line 1: it is not an answer"),
        ('{"version":1,"tokens":8,"rounds":[]}', "has no recorded drafts"),
    ],
)
def test_a_bad_record(tmp_path, text, words):
    (path := tmp_path / "rounds.jsonl").write_text(text)
    with pytest.raises(SetupError, match=words):
        read_recording(path)
