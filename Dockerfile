# Any Debian-based image with Python 3.11 or later, its venv module and its headers.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
# 13 needs driver 580 and a Turing card, or later ones; 12 suits older drivers, and Volta.
ARG CUDA=13
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
WORKDIR /src
COPY pyproject.toml setup.py README.md ./
COPY warmpix warmpix
RUN python3 -m venv /opt/warmpix \
 && /opt/warmpix/bin/pip install --no-cache-dir ".[cuda${CUDA},nvjpeg${CUDA}]" \
 && /opt/warmpix/bin/pip uninstall -y pip setuptools \
 && cd /opt/warmpix/lib/python*/site-packages \
 && find . \( -name '*.a' -o -name 'libnvrtc*.alt.so*' \) -delete \
 && find cupy cupyx cupy_backends -name '*.so' -exec strip --strip-debug {} + \
 && rm -rf numpy/*/tests

FROM ${BASE}
COPY --from=build /opt/warmpix /opt/warmpix
# Writable whatever --user is given: the kernel cache, and a place for the sharing socket.
RUN useradd --uid 10001 --create-home warmpix && install -d -m 1777 /var/cache/warmpix /run/warmpix
USER 10001
ENV PATH=/opt/warmpix/bin:$PATH \
    CUPY_CACHE_DIR=/var/cache/warmpix \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,video \
    WARMPIX_HOST=0.0.0.0
EXPOSE 8000
# Not urllib, which would send this to a proxy that the environment names.
HEALTHCHECK --interval=10s --start-period=60s CMD ["python3", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.getenv('WARMPIX_PORT') or 8000)); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["warmpix"]
CMD ["serve"]
