# A small model on CPUs, to try the chart on any cluster.
# Written by deploy/generate.py from helm/raydec/profiles/cpu-small.yaml
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
kv_cache_tokens: 16384
threads: 2
routers: 1
max_replicas: 2
drain_seconds: 60
