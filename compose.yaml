# The service, and a training job that reads its images on the same GPU. See docs/deployment.md.
#
#   DATA=/path/to/imagefolder docker compose up --build

x-gpu: &gpu
  resources:
    reservations:
      devices:
        - driver: nvidia
          device_ids: ["${GPU:-0}"]
          capabilities: [gpu]

services:
  warmpix:
    build: .
    image: warmpix
    deploy: *gpu
    restart: unless-stopped
    stop_grace_period: 30s
    ports: ["127.0.0.1:8000:8000"]
    environment:
      WARMPIX_API_KEY: ${WARMPIX_API_KEY:-}
      WARMPIX_READ_KEY: ${WARMPIX_READ_KEY:-}
      WARMPIX_CACHE_POLICY: threshold # suits reshuffled epochs
      WARMPIX_CACHE_SIZE: ${WARMPIX_CACHE_SIZE:-4GiB}
      WARMPIX_DEVICE: cuda:0
      WARMPIX_SHARE: /run/warmpix/share.sock
      WARMPIX_SHARE_MODE: "666" # the job is another user; only those who mount `sockets` get there
    volumes:
      - kernels:/var/cache/warmpix
      - sockets:/run/warmpix

  train:
    build:
      context: .
      dockerfile_inline: |
        FROM python:3.12-slim
        COPY . /src
        RUN pip install --no-cache-dir "/src[cuda13,torch]" torchvision
    deploy: *gpu
    depends_on:
      warmpix:
        condition: service_healthy
    command: python -u /examples/train_resnet18.py /data --url http://warmpix:8000
    environment:
      WARMPIX_API_KEY: ${WARMPIX_API_KEY:-}
    volumes:
      - ./examples:/examples:ro
      - ${DATA:-./data}:/data:ro
      - sockets:/run/warmpix

volumes:
  kernels:
  sockets:
