# The image of every step of a compiled pipeline, from the lock file alone.
# For NVIDIA GPUs, build with --build-arg CUDA=1.
FROM python:3.11-slim-trixie

RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv==0.14.1
WORKDIR /opt/fmzoo
COPY . .
ARG CUDA=
ENV PATH=/opt/fmzoo/.venv/bin:$PATH
RUN uv sync --frozen --no-cache --no-dev --no-editable --extra pipeline ${CUDA:+--extra cuda}
WORKDIR /
