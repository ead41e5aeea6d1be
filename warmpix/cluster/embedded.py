"""A Ray cluster of one node that belongs to this process, and speaks only over loopback."""

import math
import os
import secrets
from unittest import mock

from warmpix.cluster.config import ClusterConfig
from warmpix.device.select import find_gpu

_OBJECT_STORE_BYTES = 2 << 30


def _prepare_environment() -> None:
    """Sets the variables that Ray reads when it is imported."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: listen on loopback
    # Whoever reaches Ray's ports can run code as this user, so they need a token.
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    # Images cost a third less inside Ray's messages than through its object store.
    os.environ.setdefault("RAY_max_direct_call_object_size", str(16 << 20))
    os.environ.setdefault("RAY_task_rpc_inlined_bytes_limit", str(64 << 20))


def _count_gpus(device: str) -> int:
    """Counts the GPUs to use. If one was named, hides the others."""
    if not isinstance(index := find_gpu(device), int):
        return 0
    from cupy.cuda import runtime

    if ":" not in device:
        return int(runtime.getDeviceCount())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    return 1


def start(config: ClusterConfig, cpus: int = 0) -> ClusterConfig:
    """Starts Ray, and returns the config with the GPUs shared out among its shards.

    Ray's tasks need `cpus`, and it starts an idle worker for each. The service has no tasks.
    """
    gpus = _count_gpus(config.engine.device)
    _prepare_environment()
    import ray

    # Even with no dashboard and reporting off, the dashboard's process would ask cloud providers'
    # metadata addresses where it runs. Nothing here needs it, and no option leaves it out.
    with (
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch("ray._private.utils.set_sigterm_handler"),  # signals stay the caller's
    ):
        ray.init(
            "local",
            num_cpus=cpus,
            num_gpus=gpus,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level="warning",
        )
    config = config.changed("cluster", replica_cpus=0)
    if config.cluster.shard_gpus is None:
        share = 1 / math.ceil(config.cluster.shards / gpus) if gpus else 0
        share = math.floor(share * 10_000) / 10_000  # Ray's unit
        return config.changed("cluster", shard_gpus=share)
    return config
