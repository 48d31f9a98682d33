# From the repository's root:  docker build -f docker/Dockerfile -t lorakeet .
# For a slim image without CUDA, add:  --build-arg DEVICE=cpu

# CUDA's libraries come with torch's wheels and the driver with `--gpus`, so plain Debian is enough.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

ARG DEVICE=cuda
ARG CPU_TORCH_WHEELS=https://download.pytorch.org/whl/cpu/torch/

# Triton compiles its launcher at run time, against Python's headers.
RUN case "$DEVICE" in \
        cuda) compiler="gcc libc6-dev python3-dev" ;; \
        cpu) compiler="" ;; \
        *) echo "DEVICE must be cuda or cpu, not $DEVICE" >&2; exit 1 ;; \
    esac \
    && apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3-venv $compiler \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --uid 1000 --home-dir /data --no-create-home lorakeet \
    && install --directory --owner lorakeet --group lorakeet /data
ENV PATH=/opt/venv/bin:$PATH

# The dependencies have a layer of their own, which a change to the source leaves in the cache.
WORKDIR /opt/lorakeet
COPY pyproject.toml constraints.txt ./
RUN if [ "$DEVICE" = cpu ]; then \
        pip install --no-cache-dir --constraint constraints.txt --no-deps --no-index --find-links "$CPU_TORCH_WHEELS" torch; \
    fi \
    && python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
        print(*project["dependencies"], *project["optional-dependencies"]["s3"], sep="\n")' > requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt

COPY README.md LICENSE ./
COPY app app
COPY weights/examples examples
RUN pip install --no-cache-dir --no-deps . && rm -r app && chmod -R a+rX examples

ENV LORAKEET_HOST=0.0.0.0 \
    LORAKEET_PORT=8000 \
    LORAKEET_STORE=/data/adapters \
    LORAKEET_PRELOAD=/opt/lorakeet/examples \
    HF_HOME=/data/cache/huggingface \
    TRITON_CACHE_DIR=/data/cache/triton \
    XDG_CACHE_HOME=/data/cache \
    TMPDIR=/data \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

USER 1000:1000
WORKDIR /data
VOLUME /data
EXPOSE 8000

# The first start downloads the model and compiles kernels.
HEALTHCHECK --interval=15s --timeout=5s --start-period=10m \
    CMD python -c "import http.client, sys; c = http.client.HTTPConnection('127.0.0.1', $LORAKEET_PORT); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"

ENTRYPOINT ["lorakeet", "serve"]
