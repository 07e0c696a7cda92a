"""Recording an engine's drafts for `--record-rounds`, and reading the recording in the simulator."""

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
from raydec.worker.verify import verify_coupled

PROMPT = [777] * 3
WRONG_AT = 4  # the only output position at which the drafter is wrong
# One recorded output. Each round is [position, source, from_prompt, correct tokens, confidences].
LINE = '{"version":1,"tokens":8,"rounds":[[1,"copied",true,2,[0.9,0.8,0.7,0.6]],[5,"modelled",false,1,[0.5]]]}'


class CountingFakes(FixedGate):
    """Acts as an engine's executor, drafter and gate.

    The target's token is 1000 plus its position. The drafter proposes four tokens, and the gate verifies the first.
    """

    def submit(self, plan):
        self.plan = plan

    def publish_hidden_states(self):
        pass

    def collect(self):
        outputs = []
        for sampling_input in self.plan.sampling_inputs:
            target_tokens = list(range(1000 + sampling_input.position, 1100))
            outputs.append(SamplerOutput(verify_coupled(sampling_input.drafts, target_tokens), []))
        return StepResult(outputs)

    def propose(self, draft_requests, timeout):
        length = len(draft_requests[0].tokens)
        positions = range(length, length + 4)
        tokens = [0 if position == len(PROMPT) + WRONG_AT else 1000 + position for position in positions]
        return DraftResult([Proposal(draft_requests[0].request_id, length, COPIED, tokens, [0.5] * 4)])

    def release(self, request_id):
        pass

    def select_drafts(self, decoding, proposals, prefill):
        return {proposal.request_id: proposal.truncated(1) for proposal in proposals}


def record(folder, num_requests=1):
    recorder = rounds.RoundRecorder(str(folder))
    fakes = CountingFakes(4)
    engine = Engine(Scheduler(PagePool(8, 16), 64, 4), fakes, fakes, fakes)
    for _ in range(num_requests):
        engine.add(EngineRequest("private-id", PROMPT, SamplingParams(max_tokens=8, seed=0)))
        while engine.busy:
            engine.step()
            recorder.observe(engine.last_step)
        recorder.end("private-id")


def test_a_recording_scores_unverified_draft_tokens_too_and_holds_no_tokens_or_ids(tmp_path):
    record(tmp_path / "new")
    (file,) = (tmp_path / "new").iterdir()
    expected = [
        [1, "copied", False, 3, [0.5] * 4],
        [3, "copied", False, 1, [0.5] * 4],
        [5, "copied", False, 3, [0.5] * 3],
    ]
    assert json.loads(file.read_text()) == {"version": 1, "tokens": 8, "rounds": expected}
    assert [each.num_correct for each in read_recording(tmp_path / "new").rounds] == [3, 1, 3]


def test_a_full_or_unwritable_recording_stops_with_one_warning(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(rounds, "MAX_FILE_BYTES", 400)
    record(tmp_path, num_requests=5)
    (file,) = tmp_path.iterdir()
    assert file.read_text().count("\n") == 2
    record(file / "under a file", num_requests=2)
    assert [json.loads(line)["event"] for line in capfd.readouterr().err.splitlines()] == ["recording_stopped"] * 2


def test_a_shallower_policy_gets_the_rest_of_a_recorded_draft(tmp_path):
    path = tmp_path / "rounds.jsonl"
    path.write_text(f"{LINE}\r\n\r\n{LINE[:40]}", "utf-8-sig")  # the last line is incomplete
    draft_at = read_recording(path).drafts_for(0, 10)
    correct_and_length = [draft and (draft.num_correct, len(draft.confidences)) for draft in map(draft_at, range(10))]
    assert correct_and_length == [None, (2, 4), (1, 3), (0, 2), None, (1, 1), None, None, None, (2, 4)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINE.replace('"version":1', '"version":2'), "line 1: it has version 2, and this raydec reads version 1"),
        (f"{LINE}\n{LINE.replace('true,2', 'true,9')}\n", "line 2: it is not a line that --record-rounds wrote"),
        (LINE.replace("0.9", "NaN"), "line 1: it is not a line that --record-rounds wrote"),
        (f"{LINE[:40]}\n{LINE}", "line 1: it is not a line that --record-rounds wrote"),
        ("[]", "line 1: it is not a line that --record-rounds wrote"),
        ('{"version":1,"tokens":8,"rounds":[]}', "has no recorded drafts"),
    ],
)
def test_a_bad_recording_is_refused_with_its_cause(tmp_path, text, message):
    path = tmp_path / "rounds.jsonl"
    path.write_text(text)
    with pytest.raises(SetupError, match=message):
        read_recording(path)
