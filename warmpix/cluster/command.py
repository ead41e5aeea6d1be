"""`warmpix cluster`."""

import errno
import importlib.util
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from warmpix.cluster import embedded
from warmpix.cluster.config import ClusterConfig
from warmpix.core.interrupts import Deferred
from warmpix.errors import InvalidArgumentError, NotReadyError, ServerError, WarmpixError
from warmpix.service import logs
from warmpix.service.server.run import announce
from warmpix.service.server.sockets import bind_port
from warmpix.settings import likely_mistakes

log = logging.getLogger("warmpix")

_REMOVAL_SECONDS = 45  # Ray may be past answering
_QUIET_RAY = {"RAY_DEDUP_LOGS": "0", "RAY_DISABLE_WORKER_LOG_PREFIX": "1"}  # our lines stay whole


@contextmanager
def _joined(config: ClusterConfig) -> Iterator[ClusterConfig]:
    if importlib.util.find_spec("ray") is None:
        raise InvalidArgumentError('this needs Ray; install warmpix with the extra "cluster"')
    os.environ.update(_QUIET_RAY | dict(os.environ))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    address = config.cluster.address
    try:
        with Deferred():  # a start that is cut short leaves processes behind
            signal.signal(signal.SIGTERM, _interrupt)
            if address is None:
                config = embedded.start(config)
            else:
                _join(address)
            signal.signal(signal.SIGTERM, _interrupt)  # in place of Ray's
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
        yield config
    finally:
        if ray := sys.modules.get("ray"):
            ray.shutdown()


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, logging_level="warning")
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise ServerError(f"cannot join Ray at {address}: {error}") from None


def _interrupt(number: int, frame: object) -> None:
    signal.raise_signal(signal.SIGINT)


@contextmanager
def _with_port(config: ClusterConfig) -> Iterator[ClusterConfig]:
    """Chooses how replicas are reached, so that they never share another cluster's port."""
    if config.cluster.ingress == "auto":
        config = config.changed("cluster", ingress="proxy" if config.cluster.address else "direct")
    if config.cluster.address and config.service.port:
        yield config
        return
    # While it is bound, Ray cannot be given the port by chance. Only a listener would bar replicas.
    with (
        bind_port(config.service.host, config.service.port) as held,
        socket.socket(socket.AF_UNIX) as claim,
    ):
        host, port = held.getsockname()[:2]
        try:
            claim.bind(f"\0warmpix {host} {port}")
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise InvalidArgumentError(f"another cluster is starting on port {port}") from None
        yield config.changed("service", port=port)


def _await_shards(config: ClusterConfig, shards: list[Any]) -> str:
    """Waits until the shards are ready, and returns what they run on."""
    import ray

    share, gpus = config.cluster.shard_gpus, ray.cluster_resources().get("GPU", 0)
    if share and config.cluster.shards > (room := int(gpus) * int(1 / share)):
        shortage = f"Ray's {gpus:g} GPUs hold {room} shards with shard_gpus={share:g}; lower that"
        if config.cluster.address is None:
            raise InvalidArgumentError(shortage)
        log.warning("%s, or wait for the autoscaler", shortage)
    kinds = set()
    for number, shard in enumerate(shards):
        try:
            health = ray.get(shard.call.remote("readiness"))
        except ray.exceptions.RayError as error:
            health = NotReadyError(str(error))
        if isinstance(health, WarmpixError):
            raise NotReadyError(f"shard {number} did not start: {health}")
        kinds.add(f"decoder {health.decoder} on {health.device.partition(':')[0]}")
    return ", ".join(sorted(kinds))


def _deploy(config: ClusterConfig) -> None:
    import ray
    from ray import serve

    from warmpix.cluster import deploy

    config = deploy.with_gpus(config)
    address = config.service.host, config.service.port
    kinds = _await_shards(config, deploy.start_shards(config))
    try:
        if config.cluster.ingress == "proxy":
            serve.start(
                "EveryNode", {"host": address[0], "port": address[1]}, logging_config=deploy.QUIET
            )
            proxy = serve.context._get_global_client().http_config  # it may have run already
            address = proxy.host, proxy.port
        else:
            serve.start("Disabled", logging_config=deploy.QUIET)
        serve.run(deploy.front_of(config), name=config.cluster.name)
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise NotReadyError(f"the replicas did not start: {cause}") from None
    size = config.engine.cache_size >> 20
    log.info("Ray is at %s", ray.get_runtime_context().gcs_address)
    log.info("%d shards of %d MiB: %s", config.cluster.shards, size, kinds)
    announce(config.service, address)


def _remove(config: ClusterConfig) -> None:
    from ray import serve

    from warmpix.cluster import deploy

    if _is_deployed(config):
        serve.delete(config.cluster.name)
    deploy.stop_shards(config.namespace)


def _is_deployed(config: ClusterConfig) -> bool:
    from ray import serve

    return config.cluster.name in serve.status().applications


def _await_end_of_ray() -> None:
    import ray

    while any(node["Alive"] for node in ray.nodes()):
        time.sleep(2)


def run(config: ClusterConfig, detach: bool) -> None:
    """Starts a cluster. Unless `detach`, waits for SIGINT or SIGTERM, and then removes it."""
    if detach and config.cluster.address is None:
        raise InvalidArgumentError(
            "--detach needs --address: an embedded Ray ends with this process"
        )
    logs.configure(config.service.log_format, config.service.log_level)
    for warning in likely_mistakes(config.engine):
        log.warning("%s", warning)
    with (
        suppress(*() if detach else [KeyboardInterrupt]),
        _with_port(config) as config,
        _joined(config) as config,
    ):
        keep = detach and _is_deployed(config)  # a failed change leaves what was there
        try:
            _deploy(config)
            keep = detach
            if not detach:
                _await_end_of_ray()
                keep = True
                raise ServerError("every node of Ray has died")
        finally:
            if not keep:
                removal = threading.Thread(target=_remove, args=[config], daemon=True)
                removal.start()
                removal.join(config.service.drain_timeout + _REMOVAL_SECONDS)


def stop(config: ClusterConfig) -> None:
    """Removes what a detached run left."""
    if config.cluster.address is None:
        raise InvalidArgumentError("--stop needs --address")
    with _joined(config):
        _remove(config)
