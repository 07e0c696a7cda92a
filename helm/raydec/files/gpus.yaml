# For each gpu.type: its memory in GB, the usual number of GPUs in a node, and the nvidia.com/gpu.product label
# that NVIDIA's feature discovery gives such a node.
b200: {memory: 180, perNode: 8, product: NVIDIA-B200}
h200: {memory: 141, perNode: 8, product: NVIDIA-H200}
h100: {memory: 80, perNode: 8, product: NVIDIA-H100-80GB-HBM3}
a100: {memory: 80, perNode: 8, product: NVIDIA-A100-SXM4-80GB}
rtx3090: {memory: 24, perNode: 1, product: NVIDIA-GeForce-RTX-3090}
other: {perNode: 1}
