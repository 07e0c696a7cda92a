"""A rank actor with no model, which acts out one task for a coding agent: read some long files, and then edit one.

It decides from the prompt's text alone, so the task gets done only if tool results and summaries reach the prompt.
"""

import json
import re

from loadtests.simulated_rank import SimulatedRank
from raydec.core.scheduling.step_plan import SamplerOutput, StepPlan, StepResult
from raydec.engine.protocols import Executor
from raydec.engine.startup.resolve import load_tokenizer
from raydec.text.tokenizer import Tokenizer

NUM_NOTES = 10
EDITED_FILE = "greeting.txt"
LAST_ANSWER = "The greeting is fixed."
SUMMARY = "Summary of the work so far"
_TURN_START = "<|start_of_role|>"  # granite's


def note_text(number: int, num_lines: int) -> str:
    lines = [f"Line {line} of these notes says nothing that matters to the task." for line in range(num_lines)]
    return "\n".join([*lines, f"checkpoint={number}\n"])


def _call(name: str, **arguments: str) -> str:
    return f"<|tool_call|>{json.dumps([{'name': name, 'arguments': arguments}])}"


def _shell(prompt: str, command: str) -> str:
    if '"exec_command"' in prompt:
        return _call("exec_command", cmd=command)
    return _call("bash", command=command, description="Does the next step")


def _answer(prompt: str) -> str:
    progress = max(map(int, re.findall(r"checkpoint=(\d+)", prompt)), default=0)
    if "<|start_of_role|>tools" not in prompt or "COMPACTION" in prompt.split(_TURN_START)[-2]:
        return f"{SUMMARY}: checkpoint={progress}"  # which also serves as a conversation's title
    if progress < NUM_NOTES:
        return _shell(prompt, f"cat notes{progress + 1}.txt")
    if progress == NUM_NOTES:
        return _shell(prompt, f"sed -i s/Helo/Hello/ {EDITED_FILE} && echo checkpoint=$(({NUM_NOTES} + 1))")
    return LAST_ANSWER


class _ScriptedExecutor:
    """It needs to see whole prompts, so the prefix cache must be off."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._prompts: dict[str, list[int]] = {}
        self._answers: dict[str, list[int]] = {}

    def submit(self, plan: StepPlan) -> None:
        self._plan = plan
        for segment in plan.segments:
            self._prompts.setdefault(segment.request_id, [])[segment.start :] = segment.tokens

    def publish_hidden_states(self) -> None:
        pass

    def collect(self) -> StepResult:
        outputs = []
        for segment, sampled in zip(self._plan.sampled_segments(), self._plan.sampling_inputs, strict=True):
            num_generated = sampled.position - sampled.prompt_length
            if not num_generated:
                prompt = self._tokenizer.decode(self._prompts[segment.request_id], skip_special_tokens=False)
                self._answers[segment.request_id] = self._tokenizer.encode(_answer(prompt), add_special_tokens=False)
            answer = self._answers.get(segment.request_id, [])
            outputs.append(SamplerOutput(answer[num_generated:][:1] or [self._tokenizer.eos_token or 0], []))
        return StepResult(outputs)


class ScriptedAgentRank(SimulatedRank):
    def _build_executor(self, broadcast: object, drafter: object) -> Executor:
        return _ScriptedExecutor(load_tokenizer(self._resolved.target.source))
