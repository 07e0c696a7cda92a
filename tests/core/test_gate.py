"""Runs the real engine, gate and scheduler on a simulated clock, against machines whose costs the gate must learn."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from loadtests.gate_worlds import (
    DRAFT_MODEL,
    MAX_DEPTH,
    RIGHT,
    SMALL_MOE,
    WORLDS,
    WRONG,
    Simulation,
    World,
    active_experts,
    moe_seconds,
    tokens_in_a_long_run,
)
from raydec import SamplingParams
from raydec.core.request import EngineRequest
from raydec.core.routing.depth_cap import depth_cap
from raydec.core.scheduling.sequence import Sequence
from raydec.core.settings import EngineSettings
from raydec.core.speculation import tuning
from raydec.core.speculation.calibration import AcceptanceCurve, Calibration
from raydec.core.speculation.cost_model import BatchShape, DraftCostModel, ModelCost, StepCostModel
from raydec.core.speculation.draft_budgets import ModelDrafterPolicy
from raydec.core.speculation.gate import FixedGate
from raydec.core.speculation.regret_budget import RegretBudget
from raydec.engine.request_drafts import RequestDrafts

FIXED_DEPTHS = (0, 1, 2, 4, 8)
DRAFTERS = {
    "n-gram": World(),
    "fast model": World(draft_model=DRAFT_MODEL),
    "slow model": World(draft_model=DRAFT_MODEL, pass_seconds=0.02),
}


def one_sequence(num_tokens):
    """The shape of a step that has one sequence, with 100 tokens of context."""
    return BatchShape(1, num_tokens, num_tokens, 100, 100 * num_tokens)


def slow_unless(is_everyday, *values):
    return pytest.param(*values, marks=() if is_everyday else pytest.mark.slow)


def speedup(world, num_tokens, depth="auto"):
    return Simulation(world, depth).run(num_tokens) / Simulation(world, 0).run(num_tokens)


def reasons(simulation):
    return Counter(update.depth_reason for update in simulation.updates if update.speculation.steps)


@pytest.mark.parametrize("name", [slow_unless(name == "a draft model looks free", name) for name in WORLDS])
def test_a_long_run_is_at_least_98_percent_as_fast_as_with_speculation_off(name):
    assert speedup(WORLDS[name], tokens_in_a_long_run(WORLDS[name])) >= 0.98


def test_it_is_the_regret_budget_that_keeps_the_bound(monkeypatch):
    monkeypatch.setattr(tuning, "LOSS_ALLOWANCE", 100.0)
    assert speedup(WORLDS["a draft model looks free"], 1000) < 0.9


@pytest.mark.parametrize("name", [slow_unless(False, "drafts look free"), slow_unless(False, "a cliff")])
def test_the_regret_budget_alone_keeps_the_bound(monkeypatch, name):
    monkeypatch.setattr(RegretBudget, "cost_overrun", 1.0)
    assert speedup(WORLDS[name], tokens_in_a_long_run(WORLDS[name])) >= 0.98


@pytest.mark.slow
def test_earlier_gains_do_not_fund_a_long_run_of_losses():
    poor = WORLDS["drafts look free"]
    simulation = Simulation(replace(poor, acceptance=(0.99,)), "auto")
    plain_speed = Simulation(poor, 0).run(2000)
    assert simulation.run(20_000) > 3 * plain_speed
    simulation.world = poor
    assert simulation.run(tokens_in_a_long_run(poor)) >= 0.98 * plain_speed


@pytest.mark.parametrize(
    ("drafter", "acceptance", "streams"),
    [
        slow_unless((drafter, acceptance, streams) == ("fast model", 0.6, 4), drafter, acceptance, streams)
        for drafter in DRAFTERS
        for acceptance in (0.0, 0.3, 0.6, 0.9)
        for streams in (1, 4, 16)
    ],
)
def test_the_gate_is_near_the_best_fixed_depth(drafter, acceptance, streams):
    world = replace(DRAFTERS[drafter], acceptance=(acceptance,), streams=streams, answer_tokens=20_000)
    num_tokens = round((2400 + 400 * streams) / (1 - 0.9 * acceptance))
    speeds = {depth: Simulation(world, depth).run(num_tokens) for depth in ("auto", *FIXED_DEPTHS)}
    assert speeds["auto"] >= 0.98 * speeds[0]
    assert speeds["auto"] >= 0.94 * max(speeds.values())


def test_the_stop_threshold_rises_where_verification_becomes_compute_bound():
    step_cost = StepCostModel(ModelCost(3e9, 3e9, 1e8, 1e5, 1e5))
    for num_tokens in [1, 2, 4, 6, 8, 12] * 100:  # the step is memory-bound up to four tokens
        step_cost.observe(one_sequence(num_tokens), 0, 0.12 + 0.02 * max(num_tokens - 4, 0))
    sequence = Sequence(EngineRequest("a", [0], SamplingParams(max_tokens=100, seed=0)), 0)
    policy = ModelDrafterPolicy(DRAFT_MODEL, step_cost)
    budget = policy.budgets(one_sequence(1), [sequence], MAX_DEPTH, 1.0, lambda _: AcceptanceCurve(()))["a"]
    assert budget.stop_threshold(1) < 0.2 * budget.stop_threshold(4)
    assert 0.15 < budget.stop_threshold(4) == budget.stop_threshold(12)


def test_drafts_are_verified_for_the_requests_that_accept_them():
    world = replace(WORLDS["mixed requests"], answer_tokens=20_000)
    simulation = Simulation(world, "auto")
    assert simulation.run(5000) > 1.1 * max(Simulation(world, depth).run(5000) for depth in FIXED_DEPTHS)

    def num_verified(request_id):
        return sum(update.speculation.drafted for update in simulation.updates if update.request_id == request_id)

    assert num_verified("0") > 10 * num_verified("1")


@pytest.mark.parametrize("drafter", [slow_unless(False, "n-gram"), "fast model"])
def test_drafting_stops_while_it_fails_and_returns_when_it_pays(drafter):
    simulation = Simulation(replace(DRAFTERS[drafter], acceptance=(0.0,)), "auto")
    plain_speed = simulation.run(1500)
    assert simulation.num_draft_passes < 150
    simulation.world = replace(simulation.world, acceptance=(0.95,))
    simulation.run(2000)
    assert simulation.run(1500) > 1.5 * plain_speed


@pytest.mark.parametrize(
    ("accuracy", "min_speedup"),
    [slow_unless(False, 1.0, 2.0), (0.97, 1.5), slow_unless(False, 0.7, 0.98), (0.3, 0.98)],
)
def test_a_prediction_is_verified_as_far_as_it_pays(accuracy, min_speedup):
    rng = random.Random(1)
    output = list(range(10, 3010))

    def seconds(prediction):
        simulation = Simulation(World(), "auto")
        simulation.target_tokens = lambda position: output[position - 1 :]
        simulation.engine.drafter = None
        sampling = SamplingParams(max_tokens=2000, temperature=0, seed=0)
        simulation.engine.add(EngineRequest("a", [0], sampling, max_depth=MAX_DEPTH, prediction=prediction))
        while simulation.engine.busy:
            simulation.engine.step()
        return simulation.work_seconds

    prediction = [token if rng.random() < accuracy else WRONG for token in output]
    assert seconds([]) > min_speedup * seconds(prediction)


@pytest.mark.parametrize("name", [slow_unless(False, "drift"), "stalls"])
def test_a_noisy_machine_does_not_stop_speculation_that_pays(name):
    calm = World(acceptance=WORLDS[name].acceptance)
    assert Simulation(WORLDS[name], "auto").run(8000) > 0.9 * Simulation(calm, "auto").run(8000)


@pytest.mark.parametrize("streams", [1, 4])
def test_a_pipeline_speculates_where_it_pays(streams):
    assert speedup(World(acceptance=(0.95,), streams=streams, num_stages=2), 3000) > 1.4


def test_a_stream_that_starts_at_a_peak_drafts_deeply_once_the_peak_is_over():
    simulation = Simulation(World(acceptance=(0.99,), streams=0), "auto")
    for index, max_tokens in enumerate([600] + [40] * 63):
        simulation.engine.add(EngineRequest(str(index), [0], SamplingParams(max_tokens=max_tokens, seed=0)))
    depths = {}
    while simulation.engine.busy:
        batch_size = len(simulation.engine.scheduler.running)
        first, *_ = simulation.engine.step()
        depths[batch_size] = max(depths.get(batch_size, 0), first.speculation.drafted)
    assert depths[64] <= 2
    assert depths[1] == MAX_DEPTH


def test_no_draft_is_verified_while_prompts_wait_for_a_later_step():
    simulation = Simulation(World(acceptance=(0.99,), answer_tokens=2000), "auto")
    simulation.run(200)
    simulation.engine.add(EngineRequest("1", [0] * 2000, SamplingParams(max_tokens=1, seed=0)))
    steps = [simulation.engine.step()[0] for _ in range(4)]
    assert [(update.depth_reason, update.speculation.drafted) for update in steps[:3]] == [("backlog", 0)] * 3
    assert not simulation.engine.scheduler.pending_prefill_tokens()


@pytest.mark.parametrize(
    ("world", "depth", "commonest"),
    [
        (World(acceptance=(1.0,)), "auto", "cap"),
        (World(), 2, "cap"),
        (World(acceptance=(0.8,)), "auto", "cost"),
        (replace(DRAFTERS["slow model"], call_seconds=1e-5), "auto", "cost"),
        (World(acceptance=(0.0,), call_seconds=0.0004), "auto", "miss"),
        (WORLDS["a draft model looks free"], "auto", "debt"),
        (World(late_probability=1.0), 2, "late"),
        (World(streams=128), 16, "no_room"),
    ],
)
def test_each_step_says_what_set_its_depth(world, depth, commonest):
    simulation = Simulation(world, depth)
    simulation.run(600)
    ((reason, _),) = reasons(simulation).most_common(1)
    assert reason == commonest


def test_few_steps_are_spent_on_timing_while_speculation_pays():
    simulation = Simulation(WORLDS["good copies"], "auto")
    simulation.run(4000)
    counts = reasons(simulation)
    assert counts["timing"] / counts.total() == pytest.approx(1 / 33, rel=0.2)


def test_the_cost_of_a_step_is_learnt():
    cost = StepCostModel(SMALL_MOE)
    rng = random.Random(0)
    sizes = [1, 2, 4, 8, 16]
    for size in rng.choices(sizes, k=600):
        cost.observe(one_sequence(size), active_experts(size), moe_seconds(size) * rng.lognormvariate(0, 0.05))
    predicted = [cost.predict(one_sequence(size)) for size in sizes]
    assert predicted == pytest.approx([moe_seconds(size) for size in sizes], rel=0.1)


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
    simulation = Simulation(World(), "auto")
    simulation.run(2)  # an adaptive gate asks for nothing until it has timed a plain step
    for gate in (FixedGate(MAX_DEPTH), simulation.engine.gate):
        assert [request.depth for request in gate.plan_drafts([sequence()]).requests] == expected
    predicted = RequestDrafts(lambda request_id: []).merge([sequence(prediction=[RIGHT] * 50)], [])
    forced = RequestDrafts(lambda request_id: [RIGHT] * 50).merge([sequence(grammar="any")], [])
    assert [len(proposal.tokens) for proposal in predicted] == expected
    assert [len(proposal.tokens) for proposal in forced] == expected


@pytest.mark.parametrize(
    ("settings", "requested", "cap"),
    [
        ({}, None, 16),
        ({}, 3, 3),
        ({}, 40, 16),
        ({"depth": 8}, None, 8),
        ({"depth": 8}, 0, 0),
        ({"drafter": "none"}, 5, 0),
    ],
)
def test_the_router_caps_depth_by_the_settings_and_the_request(settings, requested, cap):
    assert depth_cap(EngineSettings(model="m", **settings), requested) == cap


@pytest.mark.parametrize(("slowdown", "num_rounds"), [(3.0, 12), (1.3, 120)])
def test_a_drafters_cost_is_still_followed_once_most_rounds_are_skipped(slowdown, num_rounds):
    cost = DraftCostModel(DRAFT_MODEL)
    for _ in range(300):
        cost.observe(2, 2, 0.004)
    for _ in range(num_rounds):
        cost.observe(2, 2, slowdown * 0.004)
    assert cost.predict(2, 2) == pytest.approx(slowdown * 0.004, rel=0.25 if slowdown > 2 else 0.03)
