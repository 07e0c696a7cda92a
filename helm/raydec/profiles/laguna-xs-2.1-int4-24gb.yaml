# Laguna XS 2.1 at 256K on one 24 GB card, quantised as it loads.
# The resident budget is approximate: past resident_tokens, a stream is not promised the same tokens.
model: poolside/Laguna-XS-2.1
quantize: int4
max_model_len: 262144
resident_tokens: 4096
kv_cache_tokens: 262144
max_batch_tokens: 256
max_running: 2
state_snapshots: 2

gpu:
  type: rtx3090
cache:
  size: 100Gi
worker:
  memory: 32Gi  # the whole KV cache is in the host's memory
