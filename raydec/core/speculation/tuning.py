"""Every constant of the adaptive gate. They change how fast tokens come, and never which tokens.

A "plain step" is one decode step of the current batch, with no drafts. Times are multiples of it wherever they can be,
so the same values serve a CPU and a GPU. `python -m loadtests.gate_ablation` removes each mechanism in turn.
"""

from typing import NamedTuple

# The regret budget, which bounds the loss by measured time

LOSS_ALLOWANCE = 0.01  # the fraction of plain decoding's time that speculation may lose
INITIAL_CREDIT_PLAIN_STEPS = 10.0  # of an account, which a short run may lose
MAX_CREDIT_PLAIN_STEPS = 32.0  # an account never holds more, so old gains fund little
MIN_OVERRUN = 1.5  # a smaller ratio of measured to predicted cost is left for the cost model to learn
OVERRUN_PRIOR_PLAIN_STEPS = 1.0  # drafts' measured cost is compared with the predicted as if this much had matched it
OVERRUN_MEMORY_STEPS = 128  # short, since the cost model soon learns the same
TIMING_INTERVAL_STEPS = 32  # a plain step is timed after this many that speculated
TIMING_LOAD_RATIO = 1.5  # and when the batch size or the predicted time has changed by this factor
STALL_PLAIN_STEPS = 4.0  # a step that loses more is charged only this much, unless a recent one lost as much

# Learning

MEMORY_STEPS = 512  # how long evidence lasts: a model drafter's acceptance, a stall, and each drafter's speedup
MAX_TRIALS = 64.0  # an acceptance rate is a moving average over about this many draft tokens
PRIOR_TRIALS = 4.0  # the weight of a rate's prior, in draft tokens
PRIOR_ACCEPTANCE = 0.9  # of a model drafter's first token; optimistic, so that an idle drafter is tried again
CONFIDENCE_BIN_EDGES = (0.2, 0.4, 0.6, 0.8, 0.9, 0.97)

# Choosing depths

MAX_DRAFT_TOKENS_PER_STEP = 128  # shared equally by the batch, which bounds the host's work on drafts
PRICED_DEPTHS = (1, 2, 4, 8)  # a model drafter's budget comes from the predicted time of a step at these depths
PAYBACK_HORIZON_TOKENS = 256  # the most output that a drafter's prefill counts on, since `max_tokens` is often far off
MIN_SURVIVAL_PROBABILITY = 0.02  # a draft token less likely than this to be kept is not considered
# A draft delays every stream and helps only one. So in a large batch it must beat its cost by this fraction.
BATCH_MARGIN = 0.2
EXPLORE_EVERY_STEPS = 128  # so that the cost model also sees steps that are deeper than seems to pay
EXPLORE_PRICE = 0.6  # the factor on the predicted cost of drafts in such a step
MISS_TIME_FRACTION = 0.005  # of the time, for calls to the drafter that find nothing; they are spaced out to fit

# Waiting for the drafter

FIXED_DEPTH_TIMEOUT_SECONDS = 5.0  # at a fixed depth, the step waits for any drafter that is not hung
BASE_TIMEOUT_SECONDS = 0.01  # otherwise it waits this long,
TIMEOUT_DRAFTING_ROUNDS = 3  # plus this multiple of each model drafter's longest predicted round

# The cost models' priors. Timings correct them while serving.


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
BREAKPOINT_TOKENS = (0, 2, 4, 8, 32)
BREAKPOINT_COMPUTE_FRACTIONS = (0.1, 0.1, 0.1, 0.4, 0.3)
# A kernel's tiles make the smallest steps' times irregular, so each size up to this learns a factor of its own.
IRREGULAR_STEP_TOKENS = 8
SIZE_FACTOR_LEARNING_RATE = 0.1  # per timing whose size differs from the last one's
MAX_SIZE_ERROR = 1.3  # a timing that is further than this factor from its prediction pulls no harder
FREE_LM_HEAD_ROWS = 8  # the LM head is memory-bound up to this many rows
FREE_DRAFT_ROWS_PER_PASS = 4  # a model drafter's pass is memory-bound up to this many rows
MIN_DRAFT_ROW_FRACTION = 0.1  # even a memory-bound row costs this fraction of its compute time
DRAFT_COST_RELATIVE_STD = 0.4  # how far each term of a model drafter's cost may be from its roofline
# In a run of steps of one shape, only one in this many updates the model. The others would teach it little, and an
# update costs 1% of a small step.
COST_UPDATE_EVERY_STEPS = 6
# The same goes for a model drafter's rounds, after this many, if they take within this factor of the predicted time.
DRAFT_COST_WARM_UP_ROUNDS = 64
MAX_ROUTINE_ERROR = 1.5

# The Kalman filter that fits both cost models, in `raydec.core.estimator`

TIMING_NOISE_STD = 0.08  # the noise in one timing, in log seconds
SLOWDOWN_DRIFT_STD = 0.03  # how far the machine's log slowdown may move from one timing to the next
OUTLIER_STDS = 1.5  # a timing more standard deviations than this from its prediction pulls no harder
COST_FORGETTING_RATE = 5e-5  # per timing, the fraction by which the costs return to their priors

# The model of how many experts a step activates. `ActiveExpertModel` has the formula.

INITIAL_SEQUENCE_EXPONENT = 0.85
INITIAL_DEPTH_EXPONENT = 0.75
MAX_EXPONENT = 1.2
EXPONENT_LEARNING_RATE = 0.05  # per observed step
SATURATED_EXPERT_FRACTION = 0.93  # a step that activates more of the experts than this says little, and is ignored
