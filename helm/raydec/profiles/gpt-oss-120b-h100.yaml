# gpt-oss-120b on one H100.
model: openai/gpt-oss-120b
max_model_len: 131072
max_running: 32
max_replicas: 4

gpu:
  type: h100
cache:
  size: 100Gi
