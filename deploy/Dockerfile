# Build from the repository's root: docker build -f deploy/Dockerfile --target cuda -t raydec:0.1.0-cuda .
# Use --target cpu for machines without a GPU. The head, router and worker pods all run the same image.
FROM python:3.11-slim-bookworm AS base
# The chart runs its pods as this user, and mounts its cache volume at /cache.
RUN useradd --uid 1000 --create-home raydec && install -d -o raydec -g raydec /cache
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton XDG_CACHE_HOME=/cache PIP_NO_CACHE_DIR=1
# The packages take several GB, so each stage installs them before it copies the source, which changes more often.
COPY pyproject.toml /opt/raydec/
COPY deploy/install.sh deploy/constraints.txt /opt/raydec/deploy/
WORKDIR /home/raydec
EXPOSE 8000
ENTRYPOINT ["raydec"]
CMD ["--help"]

FROM base AS cpu
ARG TORCH_INDEX
RUN /opt/raydec/deploy/install.sh cpu --dependencies
COPY README.md LICENSE /opt/raydec/
COPY kernels /opt/raydec/kernels
COPY raydec /opt/raydec/raydec
RUN /opt/raydec/deploy/install.sh cpu
USER 1000

FROM base AS cuda
# Triton builds its launchers with gcc, and NCCL finds RDMA devices through libibverbs. torch brings CUDA's libraries.
# They are CUDA 13's by default, which need NVIDIA's driver 580 or later on the node.
# Debian removes a package's old version when it publishes a fix, so these packages can't be pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
ARG TORCH_INDEX
RUN /opt/raydec/deploy/install.sh cuda --dependencies
COPY README.md LICENSE /opt/raydec/
COPY kernels /opt/raydec/kernels
COPY raydec /opt/raydec/raydec
RUN /opt/raydec/deploy/install.sh cuda
# Some clouds mount NVIDIA's driver under /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000
