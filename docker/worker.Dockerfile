# A worker, with every engine. From the repository's root: docker build -f docker/worker.Dockerfile -t gpupool-worker .
FROM python:3.11-slim

# The CPU kernels and Triton's launchers are compiled on first load, for the machine that runs them.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# A build sees no card, so it is told: cpu, or a CUDA or ROCm build as uv names it.
ARG TORCH=cu130
RUN --mount=target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt uv \
    && uv pip install --system --no-cache --compile-bytecode --torch-backend "$TORCH" \
        --constraints /source/constraints.txt "gpupool[vision,image,whisper,embedding] @ /source" \
    && useradd --uid 1000 --home-dir /data --create-home gpupool

# With this, the data folder is /data/gpupool. Models and compiled kernels go to /data/.cache.
ENV XDG_DATA_HOME=/data
USER 1000
WORKDIR /data
VOLUME /data
ENTRYPOINT ["gpupool"]
CMD ["worker"]
