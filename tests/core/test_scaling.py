import itertools

import pytest

from raydec import SamplingParams
from raydec.core.routing.demand import BURST_WINDOWS_SECONDS, Demand, DemandMeter
from raydec.core.routing.scaling import Scaler
from raydec.core.routing.service_rate import ServiceRate, ServiceRateMeter, mean_service_rate
from raydec.core.speculation.cost_model import ModelCost

SERVICE = ServiceRate(seconds_per_prompt_token=0.001, seconds_per_output_token=0.01)


def need(demand, rate):
    return Scaler(64, 60, goal_seconds=8).decide(0, demand, rate, cold_start_seconds=0)


def spans(decisions):
    return [(count, len(list(run))) for count, run in itertools.groupby(decisions)]


def after_a_burst(cold_start_seconds, goal_seconds=8):
    """Returns two hours of decisions, one a second, after 100 seconds of work arrive at once."""
    scaler = Scaler(64, 60, goal_seconds)
    arrived = (100_000,) * len(BURST_WINDOWS_SECONDS)
    burst = Demand(num_streams=4000, prompt_tokens=100_000, burst_prompt_tokens=arrived)
    return spans(scaler.decide(now, Demand() if now else burst, SERVICE, cold_start_seconds) for now in range(7200))


def test_need_follows_queued_work_and_the_service_rate():
    burst = Demand(num_streams=20, prompt_tokens=2000, output_tokens=2000)
    assert need(Demand(), SERVICE) == 0
    assert need(Demand(num_streams=1, prompt_tokens=10**6), SERVICE) == 1
    assert need(burst, SERVICE) == 3
    assert need(burst, ServiceRate(0.001, 0.0025)) == 1
    assert need(burst, None) == 1


def test_it_rises_at_once_does_not_flap_and_falls_after_the_hold():
    scaler = Scaler(64, 60, 8)
    demands = [Demand(150 if second < 200 and second % 40 == 5 else 0) for second in range(400)]
    decisions = [scaler.decide(second, demand, SERVICE, 0) for second, demand in enumerate(demands)]
    assert spans(decisions) == [(0, 5), (3, 221), (0, 174)]


def test_a_lull_shorter_than_the_cold_start_stops_no_replica():
    scaler = Scaler(64, 60, 8)
    busy = Demand(num_streams=10, prompt_tokens_per_second=2000)
    decisions = [scaler.decide(now, busy if now % 900 < 720 else Demand(), SERVICE, 1200) for now in range(4 * 3600)]
    assert set(decisions) == {3}


def test_headroom_for_a_burst_follows_the_goal_and_lasts_longer_the_slower_a_start_is():
    assert after_a_burst(cold_start_seconds=5) == [(79, 61), (0, 7139)]  # it is in time for the queued streams
    assert after_a_burst(cold_start_seconds=128) == [(14, 1201), (0, 5999)]
    assert after_a_burst(cold_start_seconds=10**6) == [(14, 3601), (0, 3599)]
    assert after_a_burst(cold_start_seconds=128, goal_seconds=24)[0][0] == 5


def test_streams_that_outlast_a_cold_start_get_their_slots():
    scaler = Scaler(64, 60, 8)
    decisions = [scaler.decide(now, Demand(num_streams=500), None, 120) for now in range(600)]
    assert (decisions[0], decisions[120], decisions[-1]) == (1, 7, 10)


def test_the_bursts_of_several_routers_add_up():
    meter = DemandMeter()
    for now in (50, 90, 99.5):
        meter.record_arrival(now, 100, SamplingParams(max_tokens=5))
    demand = meter.read(100, []) + meter.read(100, [])
    assert demand.burst_prompt_tokens == (200, 200, 200, 200, 400, 400, 600)
    assert demand.burst_output_tokens == (10, 10, 10, 10, 20, 20, 30)


def test_the_service_rate_is_that_of_plain_decoding():
    meter = ServiceRateMeter(ModelCost(1e9, 1e9, 1e8, 1e5, 1e5), 16)
    for num_drafts in [48, 48, 48, 0] * 200:
        meter.record(0, 16, num_drafts, 0.16 + 0.002 * num_drafts)
        service = meter.read()
    assert service.seconds_per_output_token == pytest.approx(0.01, rel=0.05)


def test_the_estimate_of_a_new_replica_does_not_cause_more_scaling():
    kimi = ModelCost(24e9, 64e9, 2e9, 7e4, 8e6, expert_bytes=1.5e9, num_experts=384, top_k=8, on_gpu=True)
    guess = ServiceRateMeter(kimi, 64).read()
    measured = ServiceRate(seconds_per_prompt_token=5e-5, seconds_per_output_token=3e-4)
    assert mean_service_rate([guess, measured, guess]) == measured
    assert need(Demand(20, prompt_tokens=20_000, output_tokens=4000), mean_service_rate([guess])) == 1


def test_the_arrival_rate_is_measured_and_fades():
    meter = DemandMeter()
    sampling = SamplingParams(max_tokens=50)
    for tick in range(3000):
        meter.record_arrival(tick / 10, 100, sampling)
    demand = meter.read(300, [(100, 0, sampling), (0, 20, sampling)])
    assert (demand.num_streams, demand.prompt_tokens, demand.output_tokens) == (2, 100, 80)
    assert (demand.prompt_tokens_per_second, demand.output_tokens_per_second) == pytest.approx((1000, 500), rel=0.02)
    assert meter.read(600, []).prompt_tokens_per_second < 1
