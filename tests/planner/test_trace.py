"""Reading arrivals from a trace, and generating them."""

import pytest

from raydec.core.errors import SetupError
from raydec.planner.simulator.arrivals import BurstPattern, generate_arrivals, scale_arrivals
from raydec.planner.simulator.trace import read_trace
from tests.models.published_configs import CONFIGS, needs_configs

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
CLEAN = HEADER + "2024-03-04 23:59:58.5000000,1200,10\n2024-03-05 00:00:01.0000000,7,1\n"
# The same two requests, as different programs and locales would save them.
VARIANTS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n") + ",,\r\n",
    "a title, and joined": "Requests in March\n\n" + CLEAN.replace(",10\n", ",10\n" + HEADER),
    "german": "sep=;\nTimestamp;Context Tokens;generated_tokens\n"
    "04.03.2024 23:59:58,5;1.200;10,0\n05.03.2024 00:00:01;7;1",
    "american": HEADER + '3/4/2024 11:59:58.5 PM,"1,200",10\n3/5/2024 12:00:01 AM,7,0\n',
    "zones, unsorted": HEADER + "2024-03-05T01:00:01+01:00,7,1\n2024-03-04T23:59:58.5Z,1200,10\n",
    "seconds, other columns": "id\tGeneratedTokens\tSeconds\tContextTokens\na\t10.0\t100\t1.2E+03\nb\t1\t102.5\t7\n",
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_a_trace_is_read_in_each_variant(tmp_path, text):
    path = tmp_path / "trace.csv"
    path.write_bytes(text.encode())
    assert read_trace(path) == [(0, 1200, 10), (2.5, 7, 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,in,out\n0,1,1", "needs columns named TIMESTAMP"),
        (HEADER, "has no requests"),
        (HEADER + "17:04.0,5,5", "line 2: '17:04.0' is not a date and a time"),
        (HEADER + "45246.76,5,5", "for plain numbers, name the column Seconds"),
        (HEADER + "2024-03-04,5,5", "is not a date and a time"),
        (CLEAN + "2024-03-05 00:00:02,-5,5", "line 4: '-5' is not a number of tokens"),
        (CLEAN + "2024-03-05 00:00:02,1.5,5", "'1.5' is not a number of tokens"),
        (CLEAN + "2024-03-05 00:00:02,1,200,5", "line 4: it has 4 cells under 3 headings"),
        (CLEAN + "2042-03-05 00:00:02,5,5", "lines 2 and 4 are more than the limit of 8 days apart"),
        ('Seconds,ContextTokens,GeneratedTokens\n"1,300",5,5', "could mark thousands or decimals"),
        ("Seconds,ContextTokens,GeneratedTokens\nnan,5,5", "'nan' is not a number of seconds"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, text, message):
    path = tmp_path / "trace.csv"
    path.write_text(text)
    with pytest.raises(SetupError, match=message):
        read_trace(path)


@needs_configs
def test_azures_published_trace_is_read():
    arrivals = read_trace(CONFIGS.parent / "traces" / "AzureLLMInferenceTrace_code.csv")
    assert len(arrivals) == 8819
    assert arrivals[0] == (0, 4808, 10)
    assert arrivals[-1] == (pytest.approx(3435.948056), 549, 173)


def test_generated_and_scaled_traffic_has_the_requested_rates_and_lengths():
    arrivals = generate_arrivals(BurstPattern(rate=2, peak=50, every=100, length=20, prompt=300, output=40), 1000)
    num_in_bursts = sum(40 <= arrival.seconds % 100 < 60 for arrival in arrivals)
    assert (num_in_bursts, len(arrivals) - num_in_bursts) == pytest.approx((50 * 200, 2 * 800), rel=0.06)
    assert sum(arrival.prompt_tokens for arrival in arrivals) / len(arrivals) == pytest.approx(300, rel=0.02)
    assert scale_arrivals(arrivals, 1) == arrivals
    for factor in (0.3, 2.5):
        assert len(scale_arrivals(arrivals, factor)) == pytest.approx(factor * len(arrivals), rel=0.04)
