// The planner's formulas, for the browser: a port of roofline.py, estimate.py and memory.py in raydec/planner.
// Those files explain the formulas, page.py defines the data, and tests/planner/test_page.py checks that both agree.

const ALL_REDUCE_BYTES = [16 * 1024, 128 * 1024, 1024 * 1024]; // the sizes at which the assumptions give a latency
const VERIFY_COST_TOKENS = 8; // the cost of verifying a token is averaged over steps from 1 token up to this many

const sum = (values) => values.reduce((total, value) => total + value, 0);
const totalSeconds = (breakdown) => sum(Object.values(breakdown));
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// The shape of a decode step in which every stream has `context` tokens, and every row is sampled.
function decodeShape(sequences, tokensPerStream, context) {
  const tokens = sequences * tokensPerStream;
  return { sequences, tokens, sampled: tokens, context: sequences * context, pairs: tokens * context };
}

// Estimates what a model holds in one TP/PP layout, and how fast it decodes.
export class LayoutEstimate {
  #devices;
  #minCacheTokens;
  #extraBytes; // the memory per device that the user's edits add
  #maxDepthByBatch;

  // The layout's memory was counted with the `original` assumptions. `assumptions` has the user's edits.
  constructor(layout, original, assumptions) {
    this.layout = layout;
    this.assumptions = assumptions;
    this.#devices = layout.memory.rooms;
    this.#minCacheTokens = layout.memory.least_cache;
    this.#extraBytes = 1e9 * (assumptions.memory_gb - original.memory_gb - assumptions.reserve_gb + original.reserve_gb);
    this.#maxDepthByBatch = layout.deepest;
  }

  get weightBytesPerRank() {
    return Math.max(...this.#devices.map((device) => device.weights));
  }

  // The largest batch that the scheduler allows.
  get maxBatch() {
    return this.#maxDepthByBatch.length;
  }

  maxDepth(batch) {
    return this.#maxDepthByBatch[batch - 1];
  }

  // How many streams of `context` tokens fit in memory at once.
  maxStreams(context) {
    const byDevice = this.#devices.map(({ free, stream: bytesPerStream, token: bytesPerToken }) => {
      const freeBytes = free + this.#extraBytes;
      const spareBytes = freeBytes - this.#minCacheTokens * bytesPerToken;
      if (spareBytes < 0) return 0;
      const stateLimit = bytesPerStream ? spareBytes / bytesPerStream : Infinity;
      return Math.floor(Math.min(freeBytes / (bytesPerStream + context * bytesPerToken), stateLimit));
    });
    return Math.min(...byDevice, Math.floor((this.layout.kv_cache_tokens ?? Infinity) / context));
  }

  // The distinct experts that a step activates per layer.
  #activeExperts({ experts, top_k }, sequences, tokens) {
    if (!experts) return 0;
    const { width_exponent, depth_exponent } = this.assumptions;
    const independentTokens = sequences ** width_exponent * (tokens / sequences) ** depth_exponent;
    return experts * (1 - (1 - top_k / experts) ** independentTokens);
  }

  // A collective in a group of `ranks`, in which a rank receives `size` bytes from each of `peers`.
  #transferSeconds(size, peers, ranks) {
    const { sum_16k_us, sum_128k_us, sum_1m_us, host_gpus, link_gb, network_gb } = this.assumptions;
    const [small, middle, large] = ALL_REDUCE_BYTES;
    const latencyBoundUs =
      sum_16k_us +
      ((sum_128k_us - sum_16k_us) * (clamp(size, small, middle) - small)) / (middle - small) +
      ((sum_1m_us - sum_128k_us) * (clamp(size, middle, large) - middle)) / (large - middle);
    const gbPerSecond = ranks <= host_gpus ? link_gb : network_gb;
    const bandwidthBoundUs = sum_16k_us + (peers * size) / (1e3 * gbPerSecond);
    return Math.max(latencyBoundUs, bandwidthBoundUs) / 1e6;
  }

  #collectiveSeconds({ tp, pp, layers, row_bytes, logit_bytes }, { tokens, sampled }) {
    const residualBytes = tokens * row_bytes;
    const betweenStages = (pp - 1) * this.#transferSeconds(residualBytes, 1, tp * pp);
    if (tp === 1) return betweenStages;
    const allReduces = (2 * layers + 1) * this.#transferSeconds(residualBytes, tp - 1, tp);
    return betweenStages + allReduces + this.#transferSeconds(sampled * logit_bytes, tp - 1, tp);
  }

  // The seconds that each part of one forward pass takes. `cost` describes the target or the drafter.
  #passTime(cost, shape, hostUs) {
    const { bandwidth_gb, bandwidth_efficiency, tflops, compute_efficiency, kernel_us, stream_us, row_us } = this.assumptions;
    const { work } = cost;
    const { sequences, tokens, sampled, context, pairs } = shape;
    const bytesPerSecond = 1e9 * bandwidth_gb * bandwidth_efficiency;
    const flopsPerSecond = 1e12 * tflops * compute_efficiency;
    const bytesAndFlops = [
      [work.dense_bytes, tokens * work.dense_flops],
      [work.head_bytes, sampled * work.head_flops],
      [this.#activeExperts(work, sequences, tokens) * work.expert_bytes, tokens * work.expert_flops],
      [sequences * work.recurrent_bytes, tokens * work.recurrent_flops],
      ...work.caches.map((cache) => {
        const attended = cache.window || context;
        return [Math.min(context, sequences * attended) * cache.bytes, Math.min(pairs, tokens * attended) * cache.flops];
      }),
    ];
    const [dense, head, experts, ...attention] = bytesAndFlops.map(([size]) => size / bytesPerSecond);
    const overheadUs = hostUs + cost.kernels * kernel_us + sequences * stream_us + sampled * row_us;
    return {
      dense: dense + head,
      experts,
      attention: sum(attention),
      compute: sum(bytesAndFlops.map(([size, flops]) => Math.max(flops / flopsPerSecond - size / bytesPerSecond, 0))),
      collectives: this.#collectiveSeconds(cost, shape),
      overhead: overheadUs / 1e6,
    };
  }

  #stepTime(streams, tokensPerStream, context) {
    return this.#passTime(this.layout.target, decodeShape(streams, tokensPerStream, context), this.assumptions.step_us);
  }

  // The target's decode step, without drafting.
  stepSeconds(streams, tokensPerStream, context) {
    return totalSeconds(this.#stepTime(streams, tokensPerStream, context));
  }

  // The time to draft `depth` tokens for every stream, including the round trip to the drafter.
  #draftingSeconds(streams, depth, context) {
    if (!depth) return 0;
    const { drafter, block: blockSize } = this.layout;
    const roundTripSeconds = this.assumptions.draft_call_us / 1e6;
    if (!drafter) return roundTripSeconds;
    const passes = blockSize > 1 ? 1 : depth;
    const draftsPerPass = depth / passes;
    const shape = { ...decodeShape(streams, blockSize, context), sampled: streams * draftsPerPass };
    return roundTripSeconds + passes * totalSeconds(this.#passTime(drafter, shape, 0));
  }

  // The speed when every step verifies `depth` draft tokens per stream.
  speed({ batch, context, acceptance }, depth) {
    const { target } = this.layout;
    const streams = Math.ceil(batch / target.pp); // one micro-batch per pipeline stage
    const breakdown = {
      ...this.#stepTime(streams, depth + 1, context),
      drafting: this.#draftingSeconds(streams, depth, context),
    };
    const seconds = totalSeconds(breakdown);
    const acceptanceLength = sum(Array.from({ length: depth + 1 }, (_, position) => acceptance ** position));
    return {
      depth,
      breakdown,
      seconds,
      acceptanceLength,
      activeExperts: this.#activeExperts(target.work, streams, streams * (depth + 1)),
      tokensPerSecond: (batch * acceptanceLength) / seconds,
      speedup: (acceptanceLength * this.stepSeconds(streams, 1, context)) / seconds,
    };
  }

  speedsByDepth(load) {
    return Array.from({ length: this.maxDepth(load.batch) + 1 }, (_, depth) => this.speed(load, depth));
  }

  bestSpeed(load) {
    return this.speedsByDepth(load).reduce((best, speed) => (speed.tokensPerSecond > best.tokensPerSecond ? speed : best));
  }

  // The mean time that each draft token adds to one stream's step.
  verifySecondsPerToken(context) {
    const addedSeconds = this.stepSeconds(1, VERIFY_COST_TOKENS, context) - this.stepSeconds(1, 1, context);
    return addedSeconds / (VERIFY_COST_TOKENS - 1);
  }
}
