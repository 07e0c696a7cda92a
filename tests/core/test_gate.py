"""Runs the real engine, gate and scheduler on a simulated clock, against a machine whose costs the gate must learn."""

import random
from dataclasses import dataclass, field

import pytest

from raydec import SamplingParams
from raydec.core.request import EngineRequest
from raydec.core.routing.depth_cap import depth_cap
from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.scheduler import Scheduler
from raydec.core.scheduling.sequence import Sequence
from raydec.core.scheduling.step_plan import SamplerOutput, StepResult
from raydec.core.settings import EngineSettings
from raydec.core.speculation.adaptive_gate import AdaptiveGate
from raydec.core.speculation.calibration import Calibration
from raydec.core.speculation.cost_model import BatchShape, ModelCost, StepCostModel
from raydec.core.speculation.gate import FixedGate
from raydec.core.speculation.proposal import COPIED, MODELLED, DraftResult, Proposal, worth_another_pass
from raydec.engine.engine import Engine
from raydec.engine.request_drafts import RequestDrafts
from raydec.worker.verify import verify_coupled

TARGET = ModelCost(2.5e8, 7.5e8, 1e8, 1e5, 1e5, expert_bytes=7.5e7, num_experts=32, top_k=8)
DRAFT_MODEL = ModelCost(5e7, 4e7, 1e7, 1e4, 1e4)
MAX_DEPTH = 16
FIXED_DEPTHS = (0, 1, 2, 4, 8)
RIGHT = 1  # the token that the target samples
WRONG = 2
PASS_SECONDS = {"n-gram": 0, "fast model": 0.002, "slow model": 0.02}


def active_experts(num_tokens):
    return 32 * (1 - 0.75 ** (num_tokens**0.8))


def true_step_seconds(num_tokens):
    return 0.004 + 0.0015 * active_experts(num_tokens) + 0.0022 * max(num_tokens - 8, 0)


def one_sequence(num_tokens):
    """The shape of a step that has one sequence, with 100 tokens of context."""
    return BatchShape(1, num_tokens, num_tokens, 100, 100 * num_tokens)


@dataclass
class World:
    """Plays the executor, the drafter and the clock. Request i's drafts are right with probability `acceptance[i]`."""

    acceptance: list[float]
    pass_seconds: float = 0.0  # of a draft model's pass; at 0 the drafts are n-gram copies
    confidence: float = 0.9  # what the drafter claims, whatever the truth
    slowdown: float = 1.0
    now: float = 0.0
    num_draft_passes: int = 0
    output: list[int] = field(default_factory=list)  # what the target samples, if that is not always RIGHT
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    def start(self, depth):
        model_drafters = {"default": DRAFT_MODEL} if self.pass_seconds else {}
        gate = AdaptiveGate(TARGET, model_drafters, MAX_DEPTH) if depth == "auto" else FixedGate(depth)
        scheduler = Scheduler(PagePool(1000, 4096), max_batch_tokens=512, max_running=64)
        self.engine = Engine(scheduler, executor=self, gate=gate, drafter=self, clock=lambda: self.now)
        for index in range(len(self.acceptance)):
            self.engine.add(EngineRequest(str(index), [0], SamplingParams(max_tokens=10**5, temperature=0, seed=0)))
        return self

    def run(self, num_steps=600):
        """Returns the tokens per simulated second over these steps."""
        start_time = self.now
        self.updates = [update for _ in range(num_steps) for update in self.engine.step()]
        return sum(len(update.tokens) for update in self.updates) / (self.now - start_time)

    # The drafter.

    def draft_depths(self, draft_requests):
        """Returns (request, depth) pairs. A draft model stops where its budget says, as the real ones do."""
        if not self.pass_seconds:
            return [(request, request.depth) for request in draft_requests]
        active = [request for request in draft_requests if request.budget]
        depths = {}
        for depth in range(1, MAX_DEPTH + 1):
            unfinished = []
            for request in active:
                depths[request.request_id] = (request, depth)
                curve = request.budget.curve
                survival = curve.probability(self.confidence) ** depth if curve else 1
                if survival > request.budget.stop_threshold(depth) and depth < request.depth:
                    unfinished.append((survival, request))
            if not worth_another_pass([(survival, depth, request.budget) for survival, request in unfinished]):
                break
            active = [request for _, request in unfinished]
        return list(depths.values())

    def propose(self, draft_requests, timeout):
        source = MODELLED if self.pass_seconds else COPIED
        proposals = []
        for request, depth in self.draft_depths(draft_requests):
            acceptance = self.acceptance[int(request.request_id)]
            tokens = [RIGHT if self.rng.random() < acceptance else WRONG for _ in range(depth)]
            confidences = [self.confidence] * depth
            proposals.append(Proposal(request.request_id, len(request.tokens), source, tokens, confidences))
        modelled_depths = [len(proposal.tokens) for proposal in proposals if source == MODELLED]
        num_passes = max(modelled_depths, default=0)
        num_rows = sum(modelled_depths)
        self.num_draft_passes += num_passes
        self.now += self.slowdown * (0.0001 + self.pass_seconds * (num_passes + 0.1 * num_rows))
        return DraftResult(proposals, num_passes, num_rows)

    def release(self, request_id):
        pass

    # The executor.

    def submit(self, plan):
        self.plan = plan

    def collect(self):
        num_tokens = sum(len(segment.tokens) for segment in self.plan.segments)
        self.now += true_step_seconds(num_tokens) * self.slowdown * self.rng.lognormvariate(0, 0.05)
        outputs = []
        for sampling_input in self.plan.sampling_inputs:
            samples = self.output[sampling_input.position - 1 :] or [RIGHT] * 70
            outputs.append(SamplerOutput(verify_coupled(sampling_input.drafts, samples), []))
        return StepResult(outputs, active_experts(num_tokens))

    def publish_hidden_states(self):
        pass


EVERYDAY_WORLDS = [("n-gram", 0.3, 4), ("fast model", 0.6, 4)]
WORLDS = [(drafter, rate, size) for drafter in PASS_SECONDS for rate in (0.0, 0.3, 0.6, 0.9) for size in (1, 4, 16)]


@pytest.mark.parametrize(
    ("drafter", "acceptance", "batch_size"),
    [world if world in EVERYDAY_WORLDS else pytest.param(*world, marks=pytest.mark.slow) for world in WORLDS],
)
def test_the_gate_is_never_slower_and_is_near_the_best_fixed_depth(drafter, acceptance, batch_size):
    speeds = {
        depth: World([acceptance] * batch_size, PASS_SECONDS[drafter]).start(depth).run(2400 // batch_size + 400)
        for depth in ("auto", *FIXED_DEPTHS)
    }
    assert speeds["auto"] >= 0.97 * speeds[0]
    assert speeds["auto"] >= 0.94 * max(speeds.values())


def test_the_stop_threshold_rises_where_verification_becomes_compute_bound():
    world = World([0.8], 0.002).start("auto")
    world.run(1)
    dense_target = ModelCost(3e9, 3e9, 1e8, 1e5, 1e5)
    gate = AdaptiveGate(dense_target, {"default": DRAFT_MODEL}, MAX_DEPTH)
    for num_tokens in [1, 2, 4, 6, 8, 12] * 100:  # the step is memory-bound up to four tokens
        gate.step_cost.observe(one_sequence(num_tokens), 0, 0.12 + 0.02 * max(num_tokens - 4, 0))
    (draft_request,), _ = gate.draft_requests(world.engine.scheduler.next_decodes())
    budget = draft_request.budget
    assert budget.stop_threshold(1) < 0.05
    assert 0.15 < budget.stop_threshold(4) == budget.stop_threshold(12)


def test_drafts_are_verified_for_the_requests_that_accept_them():
    acceptance = [0.97, 0.05, 0.05, 0.3]
    world = World(acceptance).start("auto")
    assert world.run() > 1.1 * max(World(acceptance).start(depth).run() for depth in FIXED_DEPTHS)

    def num_verified(request_id):
        return sum(update.speculation.drafted for update in world.updates if update.request_id == request_id)

    assert num_verified("0") > 10 * num_verified("1")


@pytest.mark.parametrize("pass_seconds", [pytest.param(0, marks=pytest.mark.slow), 0.003])
def test_drafting_stops_while_it_fails_and_returns_when_it_pays(pass_seconds):
    world = World([0.0], pass_seconds).start("auto")
    plain_speed = world.run(1500)
    assert world.num_draft_passes < 150
    world.acceptance = [0.95]
    world.run(1000)
    assert world.run(300) > 1.5 * plain_speed


@pytest.mark.parametrize(
    ("accuracy", "min_speedup"),
    [
        pytest.param(1.0, 2.0, marks=pytest.mark.slow),
        (0.97, 1.5),
        pytest.param(0.7, 0.97, marks=pytest.mark.slow),
        (0.3, 0.97),
    ],
)
def test_a_prediction_is_verified_as_far_as_it_pays(accuracy, min_speedup):
    rng = random.Random(1)
    output = list(range(10, 3010))

    def seconds(prediction):
        world = World([], output=output).start("auto")
        world.engine.drafter = None
        sampling = SamplingParams(max_tokens=2000, temperature=0, seed=0)
        world.engine.add(EngineRequest("a", [0], sampling, max_depth=MAX_DEPTH, prediction=prediction))
        while world.engine.busy:
            world.engine.step()
        return world.now

    prediction = [token if rng.random() < accuracy else WRONG for token in output]
    assert seconds([]) > min_speedup * seconds(prediction)


@pytest.mark.slow
def test_a_machine_that_slows_down_at_times_leaves_the_depths_alone():
    def mean_depth(slowdowns):
        world = World([0.85]).start("auto")
        num_verified = 0
        for slowdown in slowdowns * 20:
            world.slowdown = slowdown
            world.run(20)
            num_verified += sum(update.speculation.drafted for update in world.updates)
        return num_verified / 1200

    assert mean_depth([1.0, 1.0, 3.0]) == pytest.approx(mean_depth([1.0, 1.0, 1.0]), rel=0.25)


def test_the_cost_of_a_step_is_learnt():
    cost = StepCostModel(TARGET)
    rng = random.Random(0)
    sizes = [1, 2, 4, 8, 16]
    for size in rng.choices(sizes, k=600):
        cost.observe(one_sequence(size), active_experts(size), true_step_seconds(size) * rng.lognormvariate(0, 0.05))
    predicted = [cost.predict(one_sequence(size)) for size in sizes]
    assert predicted == pytest.approx([true_step_seconds(size) for size in sizes], rel=0.1)


def test_confidence_is_calibrated_against_what_was_accepted():
    calibration = Calibration()
    rng = random.Random(0)
    for _ in range(1000):
        calibration.record("a", [0.95], num_correct=int(rng.random() < 0.3))
        calibration.record("a", [0.15], num_correct=int(rng.random() < 0.8))
    curve = calibration.curve("another")
    assert curve.probability(0.95) == pytest.approx(0.3, abs=0.08)
    assert curve.probability(0.15) == pytest.approx(0.8, abs=0.08)


@pytest.mark.parametrize(("max_depth", "num_remaining", "limit"), [(3, 99, 3), (8, 3, 2), (8, 1, 0), (0, 99, 0)])
def test_no_source_of_drafts_goes_past_a_sequences_draft_limit(max_depth, num_remaining, limit):
    """The scheduler relies on this, and does not check it again."""

    def sequence(**options):
        sampling = SamplingParams(max_tokens=1 + num_remaining, seed=0)
        return Sequence(EngineRequest("a", [0], sampling, max_depth, output=[RIGHT], **options), 0)

    expected = [limit] if limit else []
    for gate in (FixedGate(MAX_DEPTH), AdaptiveGate(TARGET, {}, MAX_DEPTH)):
        draft_requests, _ = gate.draft_requests([sequence()])
        assert [request.depth for request in draft_requests] == expected
    predicted = RequestDrafts(lambda request_id: []).merge([sequence(prediction=[RIGHT] * 50)], [])
    forced = RequestDrafts(lambda request_id: [RIGHT] * 50).merge([sequence(grammar="any")], [])
    assert [len(proposal.tokens) for proposal in predicted] == expected
    assert [len(proposal.tokens) for proposal in forced] == expected


@pytest.mark.parametrize(
    ("settings", "requested", "streams_per_replica", "cap"),
    [
        ({}, None, 1, 16),
        ({}, 3, 1, 3),
        ({}, 40, 1, 16),
        ({}, None, 32, 4),
        ({}, None, 1000, 2),
        ({"depth": 8}, None, 1000, 8),
        ({"depth": 8}, 0, 1, 0),
        ({"drafter": "none"}, 5, 1, 0),
    ],
)
def test_the_router_caps_depth_by_settings_request_and_load(settings, requested, streams_per_replica, cap):
    assert depth_cap(EngineSettings(model="m", **settings), requested, streams_per_replica) == cap
