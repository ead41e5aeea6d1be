"""All that decides what a cluster runs."""

import json
from typing import Any, NamedTuple

from blake3 import blake3

import warmpix
from warmpix.errors import InvalidArgumentError
from warmpix.service.bodies.presets import Presets
from warmpix.settings import ClusterSettings, EngineSettings, ServiceSettings


class ClusterConfig(NamedTuple):
    cluster: ClusterSettings
    service: ServiceSettings
    engine: EngineSettings

    @classmethod
    def load(cls, **given: Any) -> "ClusterConfig":
        """Builds a config from cluster, service and engine settings, and the environment."""
        service, engine = (
            kind.load(**{name: given.pop(name, None) for name in kind.model_fields})
            for kind in (ServiceSettings, EngineSettings)
        )
        assert isinstance(service, ServiceSettings)
        assert isinstance(engine, EngineSettings)
        for name in ("uds", "share"):
            if getattr(service, name):
                raise InvalidArgumentError(f"{name} is for one process; use `warmpix serve`")
        if service.workers not in (0, "auto"):
            raise InvalidArgumentError("workers is for `warmpix serve`; a cluster has replicas")
        Presets(service.presets)  # refuses a bad one before anything starts
        if service.root:  # replicas start in another folder
            service = service.model_copy(update={"root": service.root.absolute()})
        cluster = ClusterSettings.load(**given)
        if cluster.address in ("", "local"):  # Ray would start one, open to the network
            raise InvalidArgumentError("to start a Ray on this machine, leave address out")
        if cluster.address and engine.device.partition(":")[2].strip("0"):
            raise InvalidArgumentError("Ray picks the GPUs of a joined cluster; use device=cuda")
        return cls(cluster, service, engine)

    def changed(self, kind: str, **settings: Any) -> "ClusterConfig":
        return self._replace(**{kind: getattr(self, kind).model_copy(update=settings)})

    @property
    def namespace(self) -> str:
        return f"warmpix-{self.cluster.name}"

    def engine_settings(self) -> dict[str, Any]:
        """A shard's engine settings. It sees only its own GPU, and counts its own cores."""
        settings = dict(self.engine) | {"device": "cuda:0" if self.cluster.shard_gpus else "cpu"}
        for name in {"pillow_threads", "copy_threads"} - self.engine.model_fields_set:
            del settings[name]
        return settings

    def shard_names(self) -> list[str]:
        """Names shards after their settings, so a running one of that name can be kept."""
        made_from = [warmpix.__version__, self.cluster.shard_gpus, self.engine_settings()]
        mark = blake3(json.dumps(made_from, sort_keys=True).encode()).hexdigest(4)
        return [f"shard-{number}-{mark}" for number in range(self.cluster.shards)]
