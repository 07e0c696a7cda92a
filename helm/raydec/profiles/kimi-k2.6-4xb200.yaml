# Kimi-K2.6 on 4 B200s, with a DFlash drafter on the first GPU.
model: nvidia/Kimi-K2.6-NVFP4
drafter: z-lab/Kimi-K2.6-DFlash
tp: 4
max_model_len: 131072
max_running: 32
max_replicas: 2
max_wait_seconds: 1800

gpu:
  type: b200
cache:
  size: 700Gi
