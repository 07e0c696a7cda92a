# gpt-oss-120b on one H100.
# Written by deploy/generate.py from helm/raydec/profiles/gpt-oss-120b-h100.yaml
version: 1
model: openai/gpt-oss-120b
max_model_len: 131072
max_running: 32
max_replicas: 4
kernels: gpu
