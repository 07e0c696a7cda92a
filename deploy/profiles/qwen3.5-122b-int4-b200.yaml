# Qwen3.5-122B on one B200, quantised as it loads, and drafting with its own MTP layer.
# Written by deploy/generate.py from helm/raydec/profiles/qwen3.5-122b-int4-b200.yaml
version: 1
model: Qwen/Qwen3.5-122B-A10B
quantize: int4
drafter: mtp
max_model_len: 262144
max_replicas: 4
kernels: gpu
