# One image for Ray's nodes and the MLflow server. From the repository's root:
#   docker build -f infra/Dockerfile -t scorepipe:cuda .
#   docker build -f infra/Dockerfile -t scorepipe:cpu --build-arg VARIANT=cpu --build-arg TORCH_INDEX_URL=… .
FROM python:3.11-slim-trixie

# Triton builds its launchers with a C compiler at run time. KubeRay's health checks may call wget.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /app

# pip's default torch brings CUDA 13's libraries, which need NVIDIA's driver 580 or later on the host.
# Builds for CPUs, or for another CUDA, are on PyTorch's own indexes.
ARG VARIANT=cuda
ARG TORCH_INDEX_URL=
COPY constraints.txt ./
RUN if [ "$VARIANT" = cpu ] && [ -z "$TORCH_INDEX_URL" ]; then \
      echo "VARIANT=cpu needs TORCH_INDEX_URL, the index of PyTorch's CPU wheels." >&2; exit 1; \
    fi \
 && pip install --constraint constraints.txt ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch \
 && python -c "import torch; assert ('cuda' if torch.version.cuda else 'cpu') == '$VARIANT', torch.__version__"

COPY . .
RUN pip install --constraint constraints.txt '.[dicom,features,heic,hub,server]'

# Without this file, every Ray head sends requests to cloud metadata addresses.
RUN useradd --create-home --uid 1000 scorepipe && echo '{}' > /home/scorepipe/ray_bootstrap_config.yaml
# /app stays root's, so a relative output, which would vanish with the container, is refused.
USER 1000

ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true
# `ray job stop` kills a job this long after its SIGTERM. Ray's default, 3 seconds, is too short for a checkpoint.
ENV RAY_JOB_STOP_WAIT_TIME_S=120
# After SIGTERM a node stays for up to this long, while training saves. It must be less than a pod's grace period.
ENV RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=120
# GKE mounts NVIDIA's driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# For MLflow's record of each run: --build-arg COMMIT=$(git rev-parse HEAD)
ARG COMMIT=
ENV SCOREPIPE_COMMIT=$COMMIT
CMD ["scorepipe", "--help"]
