# Laguna XS 2.1 with a 256K context on one 24 GB GPU, quantised as it loads.
# resident_tokens is approximate, and gives up the same-tokens promise for requests that are longer than it.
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
  memory: 32Gi  # with resident_tokens, the full KV cache is kept in host memory
