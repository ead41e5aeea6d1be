ARG BASE=python:3.12-slim

FROM ${BASE} AS build
# cuda13 needs driver 580 or later; cuda12 suits older ones.
ARG CUDA=cuda13
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
WORKDIR /src
COPY pyproject.toml setup.py README.md ./
COPY warmpix warmpix
RUN python3 -m venv /opt/warmpix && /opt/warmpix/bin/pip install --no-cache-dir ".[${CUDA}]"

FROM ${BASE}
COPY --from=build /opt/warmpix /opt/warmpix
RUN useradd --uid 10001 --create-home warmpix && install -d -m 1777 /var/cache/warmpix
USER 10001
ENV PATH=/opt/warmpix/bin:$PATH \
    CUPY_CACHE_DIR=/var/cache/warmpix \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    WARMPIX_HOST=0.0.0.0
EXPOSE 8000
HEALTHCHECK --start-period=60s CMD ["python3", "-c", "import os, urllib.request as u; u.urlopen(f'http://127.0.0.1:{os.getenv(\"WARMPIX_PORT\", 8000)}/healthz')"]
ENTRYPOINT ["warmpix"]
CMD ["serve"]
