"""Every setting, with its default and its validation.

A value comes from the argument or flag, else from `WARMPIX_<NAME>`, else from the default.
"""

import itertools
import json
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_origin

from pydantic import (
    BeforeValidator,
    DirectoryPath,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from warmpix import spelling
from warmpix.errors import InvalidArgumentError

MiB, GiB = 1 << 20, 1 << 30

_KEYS = "api_key", "read_key"
_PROC = Path("/proc/self")
_CGROUP_MOUNT = r"^\S+ \S+ \S+ (\S+) (\S+) .* - cgroup(2?) \S* (\S+)"
_CPU_LIMIT_FILES = ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]

Size = Annotated[int, BeforeValidator(spelling.size)]


def _size(default: str, description: str, ge: int = 0, le: int = 1 << 50) -> Any:
    return Field(default, description=description, ge=ge, le=le)


def _own_cgroups() -> Iterator[Path]:
    """The folders of this process's CPU group and of those above it, under cgroup v1 and v2."""
    try:
        groups, mounts = (os.fsdecode((_PROC / n).read_bytes()) for n in ("cgroup", "mountinfo"))
    except OSError:
        return
    paths = {
        controller: Path(path)
        for controllers, path in re.findall(r"^\d+:([^:]*):(.*)", groups, re.MULTILINE)
        for controller in controllers.split(",")  # v2 names none
    }
    for root, point, v2, options in re.findall(_CGROUP_MOUNT, mounts, re.MULTILINE):
        if v2 or "cpu" in options.split(","):
            path = paths.get("" if v2 else "cpu", Path(root))
            own = path.relative_to(root) if path.is_relative_to(root) else Path()
            yield from (point / group for group in (own, *own.parents))


def _cpu_limits() -> Iterator[int]:
    """The CPU limit of each cgroup that has one, in whole cores."""
    for folder, names in itertools.product(_own_cgroups(), _CPU_LIMIT_FILES):
        try:
            quota, period = (int(word) for n in names for word in (folder / n).read_text().split())
        except (OSError, ValueError):  # v2 has "max" for no limit, and v1 has -1
            continue
        if quota > 0:
            yield -(-quota // period)


def usable_cores() -> int:
    """Counts the cores that this process may use, within any CPU limit of its container."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return min([cores, *_cpu_limits()])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(f"it has {name!r} twice")
        members[name] = value
    return members


def _read_presets(given: Any) -> Any:
    """Reads the file once, here, so that all workers and replicas have the same."""
    if not isinstance(given, str | Path):
        return given
    try:
        data = Path(given).expanduser().read_bytes()
        presets = json.loads(data, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(presets, dict):
        raise ValueError('expected an object of transforms, as in {"thumbnail": {"fit": 256}}')
    return presets


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="WARMPIX_", env_ignore_empty=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Forgives what shells, files of variables and people do to a value, but for keys."""
        values = dict(given)
        for name, field in cls.model_fields.items():
            value = values.get(name)
            if name in _KEYS or not (value and isinstance(value, str)):
                continue
            text = values[name] = spelling.trimmed(value)
            is_number = field.annotation == float | None and text == "0"
            is_meant = is_number or (name == "root" and os.path.isdir(text))
            if not text or (field.default is None and spelling.means_off(text) and not is_meant):
                del values[name]
            elif get_origin(field.annotation) is Literal:
                values[name] = text.lower()
            elif field.annotation is int:
                values[name] = spelling.ungrouped(text)
        return values

    @classmethod
    def load(cls, **given: Any) -> Self:
        """Builds settings from arguments and the environment. None counts as not given."""
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            problems = []
            for problem in error.errors():
                name = str(problem["loc"][0])
                if problem["type"] == "extra_forbidden":
                    problems.append(f"there is no setting named {name!r}")
                    continue
                origin = name if given.get(name) is not None else f"WARMPIX_{name.upper()}"
                reason = problem["msg"].removeprefix("Value error, ")
                shown = "" if name in _KEYS else f"={problem['input']!r}"
                problems.append(f"{origin}{shown}: {reason}")
            raise InvalidArgumentError("; ".join(problems)) from None


class SglangSettings(Settings):
    sglang_memory: Size = _size("1GiB", "most device memory that the plug-in for SGLang takes")


class EngineSettings(Settings):
    device: str = Field("auto", description="auto, cpu, cuda or cuda:N")
    decoder: Literal["auto", "cuda", "nvjpeg", "pynvjpeg", "pillow"] = Field(
        "auto", description="auto (cuda on a GPU, else pillow), cuda, nvjpeg, pynvjpeg or pillow"
    )
    cache_size: Size = _size("4GiB", "size of the cache blob")
    cache_policy: Literal["lru", "s3fifo", "threshold", "largest"] = Field(
        "lru", description="lru, s3fifo, threshold or largest"
    )
    cache_threshold: Size = _size("0", "smallest decoded size that the threshold policy admits")
    pillow_threads: int = Field(
        default_factory=usable_cores, ge=1, description="processes that run Pillow; one per core"
    )
    pillow_timeout: float = Field(
        120, gt=0, le=86400, description="CPU seconds after which Pillow's work on a file is ended"
    )
    copy_threads: int = Field(
        default_factory=lambda: max(min(usable_cores() * 3 // 4, 12), 1),
        ge=1,
        le=16,
        description="threads that copy large transfers; three for four cores, up to 12",
    )
    scratch_budget: Size = _size("1GiB", "device memory that is kept for work in progress", ge=MiB)
    pinned_budget: Size = _size("256MiB", "most host memory that staging buffers take", ge=MiB)
    buffer_growth_factor: float = Field(
        1.1, ge=1, le=4, description="least factor by which a host buffer grows"
    )
    host_buffer_shrink_threshold: float = Field(
        0.9, ge=0, le=1, description="a pageable buffer shrinks when asked for less than this share"
    )
    max_file_size: Size = _size("128MiB", "largest encoded file", ge=1, le=GiB)
    max_pixels: int = Field(256_000_000, ge=1, description="most pixels in one image")
    max_pixels_in_flight: int = Field(
        512_000_000, ge=1, description="most pixels that Pillow decodes, or answers hold, at once"
    )
    max_output_size: Size = _size("4GiB", "largest tensor that one batch makes", ge=1)
    max_work: int = Field(
        64_000_000_000, ge=1, description="most work, in pixels read, in transforming one batch"
    )
    max_scans: int = Field(256, ge=4, description="most scans in one JPEG")

    @field_validator("device")
    @classmethod
    def _check_device(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", value.lower()):
            raise ValueError("expected auto, cpu or cuda:N")
        return value.lower()


class DecodeSettings(EngineSettings):
    """The engine of `warmpix decode`, which needs each image once."""

    cache_size: Size = _size("512MiB", "size of the cache blob")


class Credentials(Settings):
    api_key: SecretStr | None = None  # no flag: a process's arguments are public

    @field_validator(*_KEYS, check_fields=False)
    @classmethod
    def _check_key(cls, value: SecretStr | None) -> SecretStr | None:
        if value is None:
            return None
        key = value.get_secret_value().strip()  # a file or `echo` may have left a newline
        if not re.fullmatch(r"[!-~]+", key):
            raise ValueError("expected printable ASCII with no spaces")
        return SecretStr(key)


class ServiceSettings(Credentials):
    read_key: SecretStr | None = None
    host: str = Field("127.0.0.1", description="address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="port to listen on; 0 picks a free one")
    workers: Annotated[int | Literal["auto"], BeforeValidator(spelling.process_count)] = Field(
        "auto", description="processes that serve HTTP, or auto; with 0, the engine's own does"
    )
    worker_timeout: float = Field(
        10, gt=0, le=86400, description="seconds after which a frozen worker is replaced"
    )
    allowed_hosts: Annotated[str | None, BeforeValidator(spelling.hosts)] = Field(
        None, description="other names that Host may have, and sites that get CORS, with commas"
    )
    uds: str | None = Field(None, description="listen on this Unix socket instead of a port")
    root: DirectoryPath | None = Field(None, description="folder whose files requests may name")
    cache_control: str = Field(
        "no-cache", pattern=r"^[ -~]+$", description="that header, on answers from /v1/files"
    )
    presets: Annotated[dict[str, Any] | None, BeforeValidator(_read_presets)] = Field(
        None, description="JSON file of transforms that requests may ask for by name"
    )
    share: str | None = Field(
        None, description="Unix socket through which clients on this machine get device tensors"
    )
    share_mode: Annotated[str, BeforeValidator(spelling.file_mode)] = Field(
        "600", description="permissions of that socket, in octal"
    )
    max_shared_size: Size = _size("2GiB", "most device memory for one sharing client", ge=1)
    max_request_size: Size = _size("1GiB", "largest request body", ge=1)
    max_json_size: Size = _size("256MiB", "largest JSON with images in it", ge=1)
    max_items: int = Field(4096, ge=1, description="most images or keys in one request")
    max_requests_in_flight: int = Field(1024, ge=1, description="most requests served at once")
    max_bytes_in_flight: Size = _size("2GiB", "most bytes of request bodies held at once", ge=1)
    stall_timeout: float = Field(
        30, gt=0, le=86400, description="seconds in which a client must move 64 KiB, or finish"
    )
    drain_timeout: int = Field(  # a container is killed ten seconds after SIGTERM
        8, ge=0, description="seconds that running requests are given on SIGTERM"
    )
    log_format: Literal["auto", "json", "text"] = Field(
        "auto", description="json, text, or auto: text on a terminal"
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="debug, info (a line for each request), warning or error"
    )

    @property
    def has_key(self) -> bool:
        return bool(self.api_key or self.read_key)

    @field_validator("read_key")
    @classmethod
    def _keep_apart(cls, value: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if value is not None and value == info.data.get("api_key"):
            raise ValueError("it must differ from WARMPIX_API_KEY")
        return value

    @field_validator("log_level", mode="before")
    @classmethod
    def _spell_level(cls, value: object) -> object:
        return "warning" if value == "warn" else value

    @field_validator("uds", "share", "root", mode="before")
    @classmethod
    def _find_path(cls, value: object, info: ValidationInfo) -> object:
        text = str(value) if isinstance(value, bool) else value
        if not isinstance(text, str):
            return os.fspath(value) if isinstance(value, Path) else value
        if info.field_name == "root" and os.path.isdir(text):
            return text
        if spelling.means_off(text):
            return None
        if not spelling.means_on(text):
            return os.path.expanduser(text)
        if info.field_name != "share":
            raise ValueError("expected a path")
        return os.path.join(tempfile.gettempdir(), f"warmpix-{secrets.token_hex(4)}.sock")


class ClusterSettings(Settings):
    shards: int = Field(1, ge=1, le=4096, description="engines, each with a cache of cache_size")
    replicas: int = Field(2, ge=1, le=4096, description="processes that serve HTTP")
    address: str | None = Field(None, description="join this Ray cluster, and start none")
    name: str = Field("warmpix", description="of the application within Ray")
    shard_gpus: float | None = Field(
        None, ge=0, le=1, description="each shard's share of a GPU; 0 for host memory"
    )
    replica_cpus: float = Field(0, ge=0, description="CPUs that each replica reserves in Ray")
    ingress: Literal["auto", "direct", "proxy"] = Field(
        "auto", description="direct (replicas share the port), proxy (Ray Serve's), or auto"
    )
    shard_timeout: float = Field(
        10, gt=0, le=86400, description="seconds after which a silent shard counts as lost"
    )

    @field_validator("name")
    @classmethod
    def _check_name(cls, value: str) -> str:
        if not re.fullmatch(r"[\w-]{1,64}", value):
            raise ValueError("expected up to 64 letters, digits, hyphens and underscores")
        return value


def likely_mistakes(engine: EngineSettings) -> list[str]:
    """Warnings about what is valid, but hardly meant. They show no variable's value."""
    kinds = EngineSettings, ServiceSettings, ClusterSettings
    names = [name for kind in kinds for name in kind.model_fields]
    warnings = []
    for variable in sorted(os.environ):
        prefix, _, word = variable.lower().partition("_")
        if prefix == "warmpix" and word not in names and (name := spelling.nearest(word, names)):
            warnings.append(f"{variable} names no setting; did you mean WARMPIX_{name.upper()}?")
    if 0 < engine.cache_size < MiB:
        warnings.append(
            f"cache_size is only {engine.cache_size:,} bytes; give it a unit, as in 512MiB or 4GiB"
        )
    return warnings
