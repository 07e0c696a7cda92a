import contextlib
import functools

import pytest
import torch

from raydec.core.request import Limits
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
from tests.dialects import make_tokenizer
from tests.local_server import LocalServer


@pytest.fixture(autouse=True)
def no_grammar_is_slow(monkeypatch):
    """Or a busy machine would cut drafts short."""
    monkeypatch.setattr("raydec.engine.structured_output.SLOW_SECONDS", 600)


class Puppet:
    """A model that wants to say its script and then stop, and a drafter that knows it. Sampling is the real one."""

    def __init__(self, limits):
        self.script, self.prompts, self._limits, self._kernels = [], [], limits, load_kernels("reference", 1)

    def _wanted(self, done, count):
        return (self.script[done:] + [self._limits.eos_tokens[0]] * count)[:count]

    def submit(self, plan):
        self._plan = plan
        self.prompts += [segment.tokens for segment in plan.segments if not segment.start]

    def collect(self):
        draws = self._plan.sampling_inputs
        wanted = [token for d in draws for token in self._wanted(d.position - d.prompt_length, len(d.drafts) + 1)]
        logits = torch.zeros(len(wanted), self._limits.vocab_size)
        logits[range(len(wanted)), wanted] = 50
        return StepResult(verify(self._kernels, logits, draws))

    def propose(self, draft_requests, timeout):
        drafts = ((ask, self._wanted(len(ask.tokens) - ask.prompt_length, ask.depth)) for ask in draft_requests)
        return DraftResult(
            [Proposal(a.request_id, len(a.tokens), MODELLED, own, [0.9] * len(own)) for a, own in drafts]
        )

    def publish_states(self):
        pass

    def release(self, request_id):
        pass


class Stage(LocalServer):
    def say(self, text):
        self.engine.executor.script = self.tokenizer.encode(text) if isinstance(text, str) else text

    @property
    def prompt(self):
        return self.engine.executor.prompts[-1]


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    """Gives a server whose model speaks a dialect, and says what it is told to."""

    @functools.cache
    def make(name):
        tokenizer = make_tokenizer(tmp_path_factory.mktemp("tokenizer"), name)
        limits = Limits(len(tokenizer.vocabulary()) + 5, 4096, tuple(sorted(tokenizer.stop_tokens(set()))))
        puppet, guidance = Puppet(limits), StructuredOutputManager(GrammarCompiler(tokenizer.packed(), limits))
        scheduler = Scheduler(PagePool(2048, 16, prefix_cache=False), 4096, 8)
        engine = Engine(scheduler, puppet, FixedGate(64), puppet, structured_output=guidance)
        return servers.enter_context(Stage(ServeSettings(model=name, depth=64), tokenizer, limits, engine))

    with contextlib.ExitStack() as servers:
        yield make
