# Kimi-K2.6 across two nodes of 8 H100s: a pipeline stage on each, so no all-reduce crosses the network.
# Written by deploy/generate.py from helm/raydec/profiles/kimi-k2.6-2x8xh100.yaml
version: 1
model: nvidia/Kimi-K2.6-NVFP4
drafter: z-lab/Kimi-K2.6-DFlash
tp: 8
pp: 2
ranks_per_host: 8
max_model_len: 262144
max_wait_seconds: 1800
kernels: gpu
