"""Each setting's default, its choices, and what its variable gives."""

import warmpix.settings
from tests.release.describe.shapes import describe_schema
from tests.release.environment import only_settings

_KINDS = ("EngineSettings", "ServiceSettings", "ClusterSettings")
_TYPED = {  # besides the choices, and the default plus one for whole numbers
    "address": ["auto"],
    "api_key": ["a-key"],
    "buffer_growth_factor": ["1.5"],
    "cache_size": ["512MiB", "2GB", "1.5GiB", "3Gi"],
    "copy_threads": ["1", "16"],
    "device": ["cpu", "cuda", "cuda:1"],
    "host": ["localhost"],
    "host_buffer_shrink_threshold": ["0.5"],
    "name": ["other"],
    "pillow_threads": ["1", "3"],
    "port": ["0"],
    "replica_cpus": ["0.5"],
    "root": ["/"],
    "shard_gpus": ["0", "0.25"],
    "share": ["/run/share.sock"],
    "stall_timeout": ["0.5"],
    "uds": ["/run/http.sock"],
}


def _value(kind, name, **variables):
    with only_settings(**variables):
        try:
            value = getattr(kind.load(), name)
        except warmpix.InvalidArgumentError as error:
            return f"refused: {error}"
    if hasattr(value, "get_secret_value"):
        return f"secret {value.get_secret_value()}"
    return value if isinstance(value, int | float | None) else str(value)


def _describe_setting(kind, name, schema):
    choices = describe_schema(schema["properties"][name], schema).get("choices", [])
    facts, typed = {}, [*choices, *_TYPED.get(name, ())]
    if not kind.model_fields[name].default_factory:  # which goes by the machine
        default = facts["default"] = _value(kind, name)
        if isinstance(default, int | float) and default == int(default):
            typed.append(int(default) + 1)
    variable = f"WARMPIX_{name.upper()}"
    return facts | {f"{variable}={t}": _value(kind, name, **{variable: str(t)}) for t in typed}


def describe():
    described = {}
    for title in _KINDS:
        kind = getattr(warmpix.settings, title)
        schema = kind.model_json_schema()
        described[title] = {n: _describe_setting(kind, n, schema) for n in kind.model_fields}
    return described
