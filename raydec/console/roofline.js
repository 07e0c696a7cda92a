// The formulas of raydec/planner's roofline.py, prediction.py and memory.py. A test holds their results equal.

const SUM_BYTES = [16 * 1024, 128 * 1024, 1024 * 1024];
const TAXED_TOKENS = 8;

export const sum = (values) => values.reduce((total, value) => total + value, 0);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function decodeWork(sequences, each, context) {
  const tokens = sequences * each;
  return { sequences, tokens, sampled: tokens, context: sequences * context, pairs: tokens * context };
}

export class Prediction {
  // `layout` was counted under `original`, of which `assumed` is the user's edit.
  constructor(layout, original, assumed) {
    this.layout = layout;
    this.assumed = assumed;
    this.gainedBytes = 1e9 * (assumed.memory_gb - original.memory_gb - assumed.reserve_gb + original.reserve_gb);
  }

  streams(context) {
    const { rooms, least_cache } = this.layout.memory;
    const each = rooms.map((room) => {
      const free = room.free + this.gainedBytes;
      const spare = free - least_cache * room.token;
      if (spare < 0) return 0;
      return Math.floor(Math.min(free / (room.stream + context * room.token), room.stream ? spare / room.stream : Infinity));
    });
    return Math.min(...each, Math.floor((this.layout.kv_cache_tokens ?? Infinity) / context));
  }

  deepest(batch) {
    return this.layout.deepest[batch - 1];
  }

  #expertsTouched({ experts, top_k }, sequences, tokens) {
    if (!experts) return 0;
    const independent = sequences ** this.assumed.width_exponent * (tokens / sequences) ** this.assumed.depth_exponent;
    return experts * (1 - (1 - top_k / experts) ** independent);
  }

  #exchange(size, peers, ranks) {
    const { sum_16k_us, sum_128k_us, sum_1m_us, host_gpus, link_gb, network_gb } = this.assumed;
    const [small, middle, large] = SUM_BYTES;
    const measured =
      sum_16k_us +
      ((sum_128k_us - sum_16k_us) * (clamp(size, small, middle) - small)) / (middle - small) +
      ((sum_1m_us - sum_128k_us) * (clamp(size, middle, large) - middle)) / (large - middle);
    return Math.max(measured, sum_16k_us + (peers * size) / (1e3 * (ranks <= host_gpus ? link_gb : network_gb))) / 1e6;
  }

  #collectives({ tp, pp, layers, row_bytes, logit_bytes }, { tokens, sampled }) {
    const stages = (pp - 1) * this.#exchange(tokens * row_bytes, 1, tp * pp);
    if (tp === 1) return stages;
    const sums = (2 * layers + 1) * this.#exchange(tokens * row_bytes, tp - 1, tp);
    return stages + sums + this.#exchange(sampled * logit_bytes, tp - 1, tp);
  }

  #pass(model, step, hostUs) {
    const { assumed } = this;
    const { work } = model;
    const { sequences, tokens, sampled, context, pairs } = step;
    const bandwidth = 1e9 * assumed.bandwidth_gb * assumed.bandwidth_efficiency;
    const flops = 1e12 * assumed.tflops * assumed.compute_efficiency;
    const loads = [
      [work.dense_bytes, tokens * work.dense_flops],
      [work.head_bytes, sampled * work.head_flops],
      [this.#expertsTouched(work, sequences, tokens) * work.expert_bytes, tokens * work.expert_flops],
      [sequences * work.recurrent_bytes, tokens * work.recurrent_flops],
      ...work.caches.map((cache) => {
        const reach = cache.window || context;
        return [Math.min(context, sequences * reach) * cache.bytes, Math.min(pairs, tokens * reach) * cache.flops];
      }),
    ];
    const [dense, head, experts, ...attention] = loads.map(([size]) => size / bandwidth);
    const overhead = hostUs + model.kernels * assumed.kernel_us + sequences * assumed.stream_us + sampled * assumed.row_us;
    return {
      dense: dense + head,
      experts,
      attention: sum(attention),
      compute: sum(loads.map(([size, operations]) => Math.max(operations / flops - size / bandwidth, 0))),
      collectives: this.#collectives(model, step),
      overhead: overhead / 1e6,
    };
  }

  #step(streams, each, context) {
    return this.#pass(this.layout.target, decodeWork(streams, each, context), this.assumed.step_us);
  }

  stepSeconds(streams, each, context) {
    return sum(Object.values(this.#step(streams, each, context)));
  }

  #drafting(streams, depth, context) {
    if (!depth) return 0;
    const { drafter, block } = this.layout;
    const [passes, drafts] = block > 1 ? [1, depth] : [depth, 1];
    const work = { ...decodeWork(streams, block, context), sampled: streams * drafts };
    return this.assumed.draft_call_us / 1e6 + (drafter ? passes * sum(Object.values(this.#pass(drafter, work, 0))) : 0);
  }

  speed({ batch, context, acceptance }, depth) {
    const { target } = this.layout;
    const streams = Math.ceil(batch / target.pp);
    const parts = { ...this.#step(streams, depth + 1, context), drafting: this.#drafting(streams, depth, context) };
    const seconds = sum(Object.values(parts));
    const length = sum(Array.from({ length: depth + 1 }, (_, place) => acceptance ** place));
    return {
      depth,
      parts,
      seconds,
      length,
      experts: this.#expertsTouched(target.work, streams, streams * (depth + 1)),
      tokensPerSecond: (batch * length) / seconds,
      speedup: (length * this.stepSeconds(streams, 1, context)) / seconds,
    };
  }

  byDepth(load) {
    return Array.from({ length: this.deepest(load.batch) + 1 }, (_, depth) => this.speed(load, depth));
  }

  best(load) {
    return this.byDepth(load).reduce((best, speed) => (speed.tokensPerSecond > best.tokensPerSecond ? speed : best));
  }

  verifySeconds(context) {
    return (this.stepSeconds(1, TAXED_TOKENS, context) - this.stepSeconds(1, 1, context)) / (TAXED_TOKENS - 1);
  }
}
