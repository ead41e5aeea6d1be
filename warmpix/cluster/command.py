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

from warmpix.api.interrupts import Deferred
from warmpix.cluster import embedded
from warmpix.cluster.plan import Plan
from warmpix.errors import InvalidArgumentError, NotReadyError, ServerError, WarmpixError
from warmpix.service import logs
from warmpix.service.server import announce
from warmpix.service.sockets import bind_port
from warmpix.settings import likely_mistakes

log = logging.getLogger("warmpix")

_REMOVAL_SECONDS = 45  # Ray may be past answering
_QUIET_RAY = {"RAY_DEDUP_LOGS": "0", "RAY_DISABLE_WORKER_LOG_PREFIX": "1"}  # our lines stay whole


@contextmanager
def _joined(plan: Plan) -> Iterator[Plan]:
    if importlib.util.find_spec("ray") is None:
        raise InvalidArgumentError('this needs Ray; install warmpix with the extra "cluster"')
    os.environ.update(_QUIET_RAY | dict(os.environ))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    address = plan.cluster.address
    try:
        with Deferred():  # a start that is cut short leaves processes behind
            signal.signal(signal.SIGTERM, _interrupt)
            if address is None:
                plan = embedded.start(plan)
            else:
                _join(address)
            signal.signal(signal.SIGTERM, _interrupt)  # in place of Ray's
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
        yield plan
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
def _with_port(plan: Plan) -> Iterator[Plan]:
    """Settles how replicas are reached. They would share a port with another cluster's unawares."""
    if plan.cluster.ingress == "auto":
        plan = plan.changed("cluster", ingress="proxy" if plan.cluster.address else "direct")
    if plan.cluster.address and plan.service.port:
        yield plan
        return
    with bind_port(plan.service.host, plan.service.port) as probe:
        host, port = probe.getsockname()[:2]
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            claim.bind(f"\0warmpix {host} {port}")
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise InvalidArgumentError(f"another cluster is starting on port {port}") from None
        yield plan.changed("service", port=port)


def _await_shards(plan: Plan, shards: list[Any]) -> str:
    """Returns what they run on."""
    import ray

    share, gpus = plan.cluster.shard_gpus, ray.cluster_resources().get("GPU", 0)
    if share and plan.cluster.shards > (room := int(gpus) * int(1 / share)):
        shortage = f"Ray's {gpus:g} GPUs hold {room} shards with shard_gpus={share:g}; lower that"
        if plan.cluster.address is None:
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


def _deploy(plan: Plan) -> None:
    import ray
    from ray import serve

    from warmpix.cluster import deploy

    plan = deploy.with_gpus(plan)
    address = plan.service.host, plan.service.port
    kinds = _await_shards(plan, deploy.start_shards(plan))
    try:
        if plan.cluster.ingress == "proxy":
            serve.start(
                "EveryNode", {"host": address[0], "port": address[1]}, logging_config=deploy.QUIET
            )
            proxy = serve.context._get_global_client().http_config  # it may have run already
            address = proxy.host, proxy.port
        else:
            serve.start("Disabled", logging_config=deploy.QUIET)
        serve.run(deploy.front_of(plan), name=plan.cluster.name)
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise NotReadyError(f"the replicas did not start: {cause}") from None
    size = plan.engine.cache_size >> 20
    log.info("Ray is at %s", ray.get_runtime_context().gcs_address)
    log.info("%d shards of %d MiB: %s", plan.cluster.shards, size, kinds)
    announce(plan.service, address)


def _remove(plan: Plan) -> None:
    from ray import serve

    from warmpix.cluster import deploy

    if _is_deployed(plan):
        serve.delete(plan.cluster.name)
    deploy.stop_shards(plan.namespace)


def _is_deployed(plan: Plan) -> bool:
    from ray import serve

    return plan.cluster.name in serve.status().applications


def _await_end_of_ray() -> None:
    import ray

    while any(node["Alive"] for node in ray.nodes()):
        time.sleep(2)


def run(plan: Plan, detach: bool) -> None:
    """Unless `detach`, returns after SIGINT or SIGTERM, once all that it started is gone."""
    if detach and plan.cluster.address is None:
        raise InvalidArgumentError(
            "--detach needs --address: an embedded Ray ends with this process"
        )
    logs.configure(plan.service.log_format, plan.service.log_level)
    for warning in likely_mistakes(plan.engine):
        log.warning("%s", warning)
    with (
        suppress(*() if detach else [KeyboardInterrupt]),
        _with_port(plan) as plan,
        _joined(plan) as plan,
    ):
        keep = detach and _is_deployed(plan)  # a failed change leaves what was there
        try:
            _deploy(plan)
            keep = detach
            if not detach:
                _await_end_of_ray()
                keep = True
                raise ServerError("every node of Ray has died")
        finally:
            if not keep:
                removal = threading.Thread(target=_remove, args=[plan], daemon=True)
                removal.start()
                removal.join(plan.service.drain_timeout + _REMOVAL_SECONDS)


def stop(plan: Plan) -> None:
    """Removes what a detached run left."""
    if plan.cluster.address is None:
        raise InvalidArgumentError("--stop needs --address")
    with _joined(plan):
        _remove(plan)
