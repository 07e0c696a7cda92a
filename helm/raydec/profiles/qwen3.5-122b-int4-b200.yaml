# Qwen3.5-122B on one B200, quantised as it loads, and drafting with its own MTP layer.
model: Qwen/Qwen3.5-122B-A10B
quantize: int4
drafter: mtp
max_model_len: 262144
max_replicas: 4

gpu:
  type: b200
cache:
  size: 300Gi
worker:
  memory: 48Gi
