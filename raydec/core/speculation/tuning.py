"""The adaptive gate's tuning constants. They change how fast tokens come, but never the output distribution.

A "plain step" is the time of one decode step of the current batch with no drafts. It is the regret budget's unit.
"""

from typing import NamedTuple

# Waiting for the drafter

FIXED_DEPTH_TIMEOUT_SECONDS = 5.0  # at a fixed depth, the step waits for any drafter that is not hung
BASE_TIMEOUT_SECONDS = 0.005  # the adaptive timeout is the sum of this and the next two terms
TIMEOUT_PLAIN_STEPS = 0.25
TIMEOUT_DRAFTING_ROUNDS = 3  # per model drafter, in multiples of its predicted time at full depth
TIMEOUT_PREFILL_ROWS = 512  # rows of prefill that this predicted time allows for

# Budgeting a model drafter

PRIOR_ACCEPTANCE = 0.7  # the probability that a model drafter's first token is accepted, before any is observed
ACCEPTANCE_LEARNING_RATE = 0.03  # per observed first token
ACCEPTANCE_DECAY_STEPS = 4000  # the time constant of the return to the prior, so that an idle model is tried again
PAYBACK_HORIZON_TOKENS = 256  # a model drafter's prefill must pay for itself within this many output tokens
FREE_PREFILL_TOKENS = 4  # a model drafter may always catch up on this many tokens
# The cost of verifying one more draft token is averaged over each of these ranges of depth.
SHALLOW_DEPTHS = (0, 2)
MIDDLE_DEPTHS = (2, 4)
DEEP_DEPTHS = (4, 8)

# Selecting the drafts to verify

MIN_SURVIVAL_PROBABILITY = 0.02  # a draft token less likely than this to be kept is not considered
MAX_LOOKAHEAD_LOSS_TOKENS = 0.5  # the search for the best depth stops once the profit is this far below its peak
# A draft delays every sequence in the batch and helps only one. So copied drafts must beat their cost by up to this
# fraction in a large batch, which loses little throughput near the optimum.
COPY_FAIRNESS_MARGIN = 0.2
EXPLORE_EVERY_STEPS = 256  # so that the cost model also sees steps that are deeper than seems to pay
EXPLORE_COST_FACTOR = 0.5  # an exploring step takes drafts to cost this fraction of their predicted time

# Calibrating the drafter's confidence

CONFIDENCE_BIN_EDGES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.87, 0.93, 0.97, 0.99)
BIN_PRIOR_TRIALS = 4.0  # a bin starts at its midpoint, with the weight of this many draft tokens
BIN_MAX_TRIALS = 200.0  # a bin's acceptance rate is a moving average over about this many draft tokens
REQUEST_BIAS_LEARNING_RATE = 0.18  # in log odds, per unit of error in a predicted probability
REQUEST_BIAS_DECAY = 0.97  # the factor per draft token

# The regret budget

EXPLORATION_ALLOWANCE = 0.015  # the fraction of all step time that a source of drafts may lose, to see if it pays
INITIAL_BALANCE_PLAIN_STEPS = 6.0
MAX_BALANCE_PLAIN_STEPS = 12.0  # so that old gains cannot fund a long run of losses
MIN_BALANCE_PLAIN_STEPS = -8.0  # so that one bad spell cannot shut a source out for long
MIN_PROBE_BALANCE_PLAIN_STEPS = 5.0  # above this, a model drafter that is not expected to pay may still be probed
AMORTIZATION_RATE = 1 / 128  # the fraction of a model drafter's unpaid prefill cost charged per step that it helps in
SPEEDUP_LEARNING_RATE = 0.01  # per step, for the moving average of the speedup

# Per-request priors on copied drafts

PRIOR_BREAK_EVEN_TOKENS = 1  # a request's copies are discounted until they have gained this much
PRIOR_DISCOUNT_PER_TOKEN = 0.3  # they are weighted by 1 / (1 + this * the shortfall in tokens)
PRIOR_DECAY = 0.98  # the factor on a request's gain, per proposal
PRIOR_MAX_GAIN_TOKENS = 8.0

# The cost models. These are starting points: timings correct them while serving.


class DevicePrior(NamedTuple):
    """A rough roofline for a kind of device. Only the ratios matter, since the first timing sets the scale."""

    bytes_per_second: float
    flops_per_second: float
    sampled_row_seconds: float  # to sample from one row of logits


CPU_PRIOR = DevicePrior(bytes_per_second=35e9, flops_per_second=250e9, sampled_row_seconds=5e-5)
GPU_PRIOR = DevicePrior(bytes_per_second=5e12, flops_per_second=5e14, sampled_row_seconds=5e-6)
PASS_OVERHEAD_SECONDS = 1e-3  # per forward pass
SEQUENCE_OVERHEAD_SECONDS = 3e-5  # per sequence in a step
DRAFTER_CALL_SECONDS = 3e-4  # per round trip to the drafter
# Small batches are memory-bound, so step time is piecewise linear in tokens. Each token past a breakpoint adds that
# breakpoint's fraction of its compute time.
BREAKPOINT_TOKENS = (0, 4, 8, 32)
BREAKPOINT_COMPUTE_FRACTIONS = (0.1, 0.2, 0.4, 0.3)
FREE_LM_HEAD_ROWS = 8  # the LM head is memory-bound up to this many rows
FREE_DRAFT_ROWS_PER_PASS = 4  # a model drafter's pass is memory-bound up to this many rows
MIN_DRAFT_ROW_FRACTION = 0.1  # even a memory-bound row costs this fraction of its compute time
DRAFT_COST_RELATIVE_STD = 0.4  # how far each term of a model drafter's cost may be from its roofline
# In a run of steps of one shape, only one in this many updates the model. The others would teach it little, and an
# update costs 1% of a small step.
COST_UPDATE_EVERY_STEPS = 6

# The model of how many experts a step activates. `ActiveExpertModel` has the formula.

INITIAL_SEQUENCE_EXPONENT = 0.85
INITIAL_DEPTH_EXPONENT = 0.75
MAX_EXPONENT = 1.2
EXPONENT_LEARNING_RATE = 0.05  # per observed step
SATURATED_EXPERT_FRACTION = 0.93  # a step that activates more of the experts than this says little, and is ignored
