"""The real gate and scheduler on a simulated clock, against a machine whose costs the gate isn't told."""

import random
from dataclasses import dataclass, field

import pytest

from raydec import SamplingParams
from raydec.core.request import EngineRequest
from raydec.core.routing.depth_cap import depth_cap
from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.scheduler import Scheduler
from raydec.core.scheduling.step_plan import SamplerOutput, StepResult
from raydec.core.settings import EngineSettings
from raydec.core.speculation.calibration import Calibration
from raydec.core.speculation.cost_model import BatchShape, ModelCost, StepCostModel
from raydec.core.speculation.gate import AdaptiveGate, FixedGate
from raydec.core.speculation.proposal import COPIED, MODELLED, DraftResult, Proposal, worth_another_pass
from raydec.engine.engine import Engine
from raydec.worker.verify import coupled

TARGET = ModelCost(2.5e8, 7.5e8, 1e8, 1e5, 1e5, expert_bytes=7.5e7, experts=32, top_k=8)
SMALL = ModelCost(5e7, 4e7, 1e7, 1e4, 1e4)
RIGHT, WRONG = 1, 2


def experts_touched(tokens):
    return 32 * (1 - 0.75 ** (tokens**0.8))


def true_seconds(tokens):
    return 0.004 + 0.0015 * experts_touched(tokens) + 0.0022 * max(tokens - 8, 0)


@dataclass
class World:
    """The executor, the drafter and the clock. Request i's drafts are right with chance `chances[i]`."""

    chances: list[float]
    pass_seconds: float = 0.0  # above 0, drafts come from a model
    confidence: float = 0.9  # what the drafter claims, whatever the truth
    slowdown: float = 1.0
    now: float = 0.0
    passes: int = 0
    text: list[int] = field(default_factory=list)  # what the target says, where that isn't always RIGHT
    dice: random.Random = field(default_factory=lambda: random.Random(0))

    def depths(self, draft_requests):
        if not self.pass_seconds:
            return [(draft_request, draft_request.depth) for draft_request in draft_requests]
        active, depths = [draft_request for draft_request in draft_requests if draft_request.budget], {}
        for depth in range(1, 17):
            depths |= {draft_request.request_id: (draft_request, depth) for draft_request in active}
            alive = [(a.budget.curve.probability(self.confidence) ** depth if a.budget.curve else 1, a) for a in active]
            alive = [
                (survival, draft_request)
                for survival, draft_request in alive
                if survival > draft_request.budget.stop_threshold(depth) and depth < draft_request.depth
            ]
            active = [draft_request for _, draft_request in alive] * worth_another_pass(
                [(chance, depth, draft_request.budget) for chance, draft_request in alive]
            )
        return depths.values()

    def propose(self, draft_requests, timeout):
        proposals = []
        for draft_request, depth in self.depths(draft_requests):
            tokens = [
                RIGHT if self.dice.random() < self.chances[int(draft_request.request_id)] else WRONG
                for _ in range(depth)
            ]
            source = MODELLED if self.pass_seconds else COPIED
            proposals.append(
                Proposal(draft_request.request_id, len(draft_request.tokens), source, tokens, [self.confidence] * depth)
            )
        depths = [len(proposal.tokens) for proposal in proposals] if self.pass_seconds else []
        self.passes += max(depths, default=0)
        self.now += self.slowdown * (0.0001 + self.pass_seconds * (max(depths, default=0) + 0.1 * sum(depths)))
        return DraftResult(proposals, max(depths, default=0), sum(depths))

    def release(self, request_id):
        pass

    def submit(self, plan):
        self.plan = plan

    def publish_states(self):
        pass

    def collect(self):
        tokens = BatchShape.of(self.plan).tokens
        self.now += true_seconds(tokens) * self.slowdown * self.dice.lognormvariate(0, 0.05)
        outcomes = [
            SamplerOutput(coupled(draw.drafts, self.text[draw.position - 1 :] or [RIGHT] * 70), [])
            for draw in self.plan.sampling_inputs
        ]
        return StepResult(outcomes, experts_touched(tokens))

    def start(self, depth):
        gate = (
            AdaptiveGate(TARGET, {"default": SMALL} if self.pass_seconds else {}, 16)
            if depth == "auto"
            else FixedGate(depth)
        )
        self.engine = Engine(Scheduler(PagePool(1000, 4096), 512, 64), self, gate, self, lambda: self.now)
        for index in range(len(self.chances)):
            self.engine.add(EngineRequest(str(index), [0], SamplingParams(max_tokens=10**5, temperature=0, seed=0)))
        return self

    def speed(self, steps=600):
        began = self.now
        self.updates = [update for _ in range(steps) for update in self.engine.step()]
        return sum(len(update.tokens) for update in self.updates) / (self.now - began)


@pytest.mark.parametrize("streams", [1, 4, 16])
@pytest.mark.parametrize("chance", [0.0, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("pass_seconds", [0, 0.002, 0.02], ids=["copies", "a quick model", "a slow model"])
def test_the_gate_is_never_slower_and_near_the_best_fixed_depth(streams, chance, pass_seconds):
    speeds = {
        depth: World([chance] * streams, pass_seconds).start(depth).speed(2400 // streams + 400)
        for depth in ("auto", 0, 1, 2, 4, 8)
    }
    assert speeds["auto"] >= 0.97 * speeds[0]
    assert speeds["auto"] >= 0.94 * max(speeds.values())


def test_a_deep_draft_must_repay_the_dearer_slot_that_it_would_take():
    dense = ModelCost(3e9, 3e9, 1e8, 1e5, 1e5)
    world = World([0.8], 0.002).start("auto")
    world.speed(1)
    gate = AdaptiveGate(dense, {"default": SMALL}, 16)
    for tokens in [1, 2, 4, 6, 8, 12] * 100:  # four tokens hide behind the reading of weights
        gate.step_cost.observe(BatchShape(1, tokens, tokens, 100, 100 * tokens), 0, 0.12 + 0.02 * max(tokens - 4, 0))
    (draft_request,), _ = gate.draft_requests(world.engine.scheduler.decoding())
    assert (
        draft_request.budget.stop_threshold(1)
        < 0.05
        < 0.15
        < draft_request.budget.stop_threshold(4)
        == draft_request.budget.stop_threshold(12)
    )


def test_slots_go_to_the_requests_that_earn_them():
    chances = [0.97, 0.05, 0.05, 0.3]
    world = World(chances).start("auto")
    assert world.speed() > 1.1 * max(World(chances).start(depth).speed() for depth in (0, 1, 2, 4, 8))
    drafted = [sum(u.speculation.drafted for u in world.updates if u.request_id == str(i)) for i in range(4)]
    assert drafted[0] > 10 * drafted[1]


@pytest.mark.parametrize("pass_seconds", [0, 0.003])
def test_drafting_stops_where_it_fails_and_returns_when_it_pays(pass_seconds):
    world = World([0.0], pass_seconds).start("auto")
    plain = world.speed(1500)
    assert world.passes < 150
    world.chances = [0.95]
    world.speed(1000)
    assert world.speed(300) > 1.5 * plain


@pytest.mark.parametrize(("right", "least"), [(1.0, 2.0), (0.97, 1.5), (0.7, 0.97), (0.3, 0.97)])
def test_a_prediction_is_verified_as_far_as_it_pays(right, least):
    dice, text = random.Random(1), [10 + at for at in range(3000)]

    def speed(prediction):
        world = World([]).start("auto")
        world.engine.drafter, world.text = None, text
        sampling = SamplingParams(max_tokens=2000, temperature=0, seed=0)
        world.engine.add(EngineRequest("a", [0], sampling, max_depth=16, prediction=prediction))
        while world.engine.busy:
            world.engine.step()
        return 1 / world.now

    assert speed([token if dice.random() < right else WRONG for token in text]) > least * speed([])


def test_a_noisy_neighbour_leaves_the_depths_alone():
    def mean_depth(noisy):
        world, drafted = World([0.85]).start("auto"), 0
        for spell in range(60):
            world.slowdown = 3.0 if noisy and spell % 3 == 2 else 1.0
            world.speed(20)
            drafted += sum(update.speculation.drafted for update in world.updates)
        return drafted / 1200

    assert mean_depth(True) == pytest.approx(mean_depth(False), rel=0.25)


def test_the_cost_of_a_step_is_learnt():
    cost, dice = StepCostModel(TARGET), random.Random(0)
    works = [BatchShape(1, tokens, tokens, 100, 100 * tokens) for tokens in (1, 2, 4, 8, 16)]
    for work in dice.choices(works, k=600):
        cost.observe(work, experts_touched(work.tokens), true_seconds(work.tokens) * dice.lognormvariate(0, 0.05))
    assert [cost.predict(work) for work in works] == pytest.approx([true_seconds(w.tokens) for w in works], rel=0.1)


def test_confidence_is_calibrated_against_what_was_accepted():
    calibration, dice = Calibration(), random.Random(0)
    for _ in range(1000):
        calibration.record("a", [0.95], dice.random() < 0.3)
        calibration.record("a", [0.15], dice.random() < 0.8)
    curve = calibration.curve("another")
    assert (curve.probability(0.95), curve.probability(0.15)) == pytest.approx((0.3, 0.8), abs=0.08)


@pytest.mark.parametrize(
    ("settings", "requested", "streams", "cap"),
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
def test_the_routers_cap(settings, requested, streams, cap):
    assert depth_cap(EngineSettings(model="m", **settings), requested, streams) == cap
