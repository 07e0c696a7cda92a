import contextlib
import functools

import pytest
import torch

from raydec.core.request import Logprob, RequestLimits
from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.scheduler import Scheduler
from raydec.core.scheduling.step_plan import StepResult
from raydec.core.settings import ServeSettings
from raydec.core.speculation.gate import FixedGate
from raydec.core.speculation.proposal import MODELLED, DraftResult, Proposal
from raydec.engine.engine import Engine
from raydec.engine.structured_output import StructuredOutputManager
from raydec.text.grammar_compiler import GrammarCompiler
from raydec.worker.verify import verify
from raydec_kernels import load_kernels
from tests.chat_formats import make_tokenizer
from tests.local_server import LocalServer

CONTEXT_TOKENS = 4096
DRAFT_DEPTH = 64


@pytest.fixture(autouse=True)
def no_grammar_is_slow(monkeypatch):
    """The engine drops the drafts of a grammar whose masks are slow, which on a busy machine could be any grammar."""
    monkeypatch.setattr("raydec.engine.structured_output.SLOW_SECONDS", 600)


class ScriptedModel:
    """An executor whose logits favour the tokens of `script` and then EOS, and a drafter that proposes the same.

    Sampling, grammar masks and verification are the real ones, so a grammar can force it off its script.
    """

    def __init__(self, limits):
        self.script = []
        self.write_script = None  # if set, it gives each prompt its own script
        self.prompts = []  # of every request so far
        self._limits = limits
        self._kernels = load_kernels("reference", 1)

    def _next_tokens(self, num_generated, count):
        return (self.script[num_generated:] + [self._limits.eos_tokens[0]] * count)[:count]

    def submit(self, plan):
        self._plan = plan
        for prompt in (segment.tokens for segment in plan.segments if not segment.start):
            self.prompts.append(prompt)
            self.script = self.write_script(prompt) if self.write_script else self.script

    def collect(self):
        sampling_inputs = self._plan.sampling_inputs
        favoured = []
        for each in sampling_inputs:
            favoured += self._next_tokens(each.position - each.prompt_length, len(each.drafts) + 1)
        logits = torch.zeros(len(favoured), self._limits.vocab_size)
        logits[range(len(favoured)), favoured] = 50
        prompt_logprobs = [[Logprob(0.0, [])] * len(each.tokens) for each in self._plan.prompt_logprobs_inputs]
        return StepResult(verify(self._kernels, logits, sampling_inputs), prompt_logprobs=prompt_logprobs)

    def propose(self, draft_requests, timeout):
        proposals = []
        for request in draft_requests:
            drafts = self._next_tokens(len(request.tokens) - request.prompt_length, request.depth)
            proposals.append(Proposal(request.request_id, len(request.tokens), MODELLED, drafts, [0.9] * len(drafts)))
        return DraftResult(proposals)

    def publish_hidden_states(self):
        pass

    def release(self, request_id):
        pass


class ScriptedServer(LocalServer):
    def script(self, output):
        """Sets the text or the tokens that the model tries to generate for every later request.

        It may also be a function from a prompt's text to the answer's.
        """

        def write_script(prompt):
            return self.tokenizer.encode(output(self.tokenizer.decode(prompt, skip_special_tokens=False)))

        self.engine.executor.write_script = write_script if callable(output) else None
        self.engine.executor.script = self.tokenizer.encode(output) if isinstance(output, str) else output

    @property
    def last_prompt(self):
        return self.engine.executor.prompts[-1]

    @property
    def last_prompt_text(self):
        return self.tokenizer.decode(self.last_prompt, skip_special_tokens=False)


@pytest.fixture(scope="module")
def scripted_server(tmp_path_factory):
    """A function that returns the `ScriptedServer` for a chat format, given its name in `CHAT_FORMATS`."""

    @functools.cache
    def make(name):
        tokenizer = make_tokenizer(tmp_path_factory.mktemp("tokenizer"), name)
        vocab_size = len(tokenizer.vocabulary()) + 5  # real models pad theirs too
        limits = RequestLimits(vocab_size, CONTEXT_TOKENS, tuple(sorted(tokenizer.stop_tokens(set()))))
        model = ScriptedModel(limits)
        structured_output = StructuredOutputManager(GrammarCompiler(tokenizer.serialize_for_grammars(), limits))
        scheduler = Scheduler(PagePool(2048, 16, prefix_cache=False), CONTEXT_TOKENS, 8)
        engine = Engine(scheduler, model, FixedGate(DRAFT_DEPTH), model, structured_output=structured_output)
        settings = ServeSettings(model=name, depth=DRAFT_DEPTH)
        return servers.enter_context(ScriptedServer(settings, tokenizer, limits, engine))

    with contextlib.ExitStack() as servers:
        yield make
