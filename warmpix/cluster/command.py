"""`warmpix cluster`."""

import importlib.util
import logging
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from warmpix.cluster import embedded
from warmpix.cluster.plan import Plan
from warmpix.errors import InvalidArgumentError, NotReadyError, ServerError, WarmpixError
from warmpix.service import logs
from warmpix.service.server import announce
from warmpix.service.sockets import bind_port

log = logging.getLogger("warmpix")

_QUIET_RAY = {"RAY_DEDUP_LOGS": "0", "RAY_DISABLE_WORKER_LOG_PREFIX": "1"}  # our lines stay whole


@contextmanager
def _joined(plan: Plan) -> Iterator[Plan]:
    if importlib.util.find_spec("ray") is None:
        raise InvalidArgumentError('this needs Ray; install warmpix with the extra "cluster"')
    os.environ.update(_QUIET_RAY | dict(os.environ))
    address = plan.cluster.address
    if address is None:
        plan = embedded.start(plan)
    import ray

    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    try:
        if address is not None:
            try:
                ray.init(address, logging_level="warning")
            except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                raise ServerError(f"cannot join Ray at {address}: {error}") from None
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # in place of Ray's
        yield plan
    finally:
        ray.shutdown()


def _with_port(plan: Plan) -> Plan:
    """Settles how replicas are reached. They would share a port with a stranger's unawares."""
    if plan.cluster.ingress == "auto":
        plan = plan.changed("cluster", ingress="proxy" if plan.cluster.address else "direct")
    if plan.cluster.address and plan.service.port:
        return plan
    with bind_port(plan.service.host, plan.service.port) as probe:
        return plan.changed("service", port=probe.getsockname()[1])


def _await_shards(plan: Plan, shards: list[Any]) -> str:
    """Returns what they run on."""
    import ray

    wanted = plan.cluster.shards * (plan.cluster.shard_gpus or 0)
    if wanted > (present := ray.cluster_resources().get("GPU", 0)):
        shortage = f"the shards need {wanted:g} GPUs and Ray has {present:g}; see --shard-gpus"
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
    host, port = plan.service.host, plan.service.port
    kinds = _await_shards(plan, deploy.start_shards(plan))
    quiet = {"enable_access_log": False, "log_level": "WARNING"}
    if plan.cluster.ingress == "proxy":
        serve.start("EveryNode", {"host": host, "port": port}, logging_config=quiet)
    else:
        serve.start("Disabled", logging_config=quiet)
    try:
        serve.run(deploy.front_of(plan), name=plan.cluster.name)
    except (RuntimeError, ray.exceptions.RayError, serve.exceptions.RayServeException) as error:
        raise NotReadyError(f"the replicas did not start: {error}") from None
    size = plan.engine.cache_size >> 20
    log.info("Ray is at %s", ray.get_runtime_context().gcs_address)
    log.info("%d shards of %d MiB: %s", plan.cluster.shards, size, kinds)
    announce(plan.service, (host, port))


def _remove(plan: Plan) -> None:
    from ray import serve

    from warmpix.cluster import deploy

    if plan.cluster.name in serve.status().applications:
        serve.delete(plan.cluster.name)
    deploy.stop_shards(plan.namespace)


def run(plan: Plan, detach: bool) -> None:
    """Unless `detach`, returns after SIGINT or SIGTERM, once all that it started is gone."""
    if detach and plan.cluster.address is None:
        raise InvalidArgumentError(
            "--detach needs --address: an embedded Ray ends with this process"
        )
    logs.configure(plan.service)
    with _joined(_with_port(plan)) as plan:
        try:
            _deploy(plan)
            while not detach:
                time.sleep(3600)
        except KeyboardInterrupt:
            if detach:
                raise
        finally:
            if not detach:
                _remove(plan)


def stop(plan: Plan) -> None:
    """Removes what a detached run left."""
    if plan.cluster.address is None:
        raise InvalidArgumentError("--stop needs --address")
    with _joined(plan):
        _remove(plan)
