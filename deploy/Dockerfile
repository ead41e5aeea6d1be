# For KubeRay, which starts Ray in the image itself. Build it from the root of the checkout.
FROM python:3.12-slim
# 13 needs driver 580 and a Turing card, or later ones; 12 suits older drivers, and Volta.
ARG CUDA=13
# gcc builds the copy helper; KubeRay's probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml setup.py README.md /src/
COPY warmpix /src/warmpix
RUN pip install --no-cache-dir "/src[cluster,cuda${CUDA}]" && useradd --uid 10001 --create-home warmpix
USER 10001
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
