"""The commands and their flags."""

import argparse
import io
import os
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TypeVar, get_args

import warmpix
from warmpix.cli.streams import forgiving_streams, output, remark
from warmpix.core.checks import parse_size
from warmpix.core.interrupts import unwinding_on_termination
from warmpix.errors import InvalidArgumentError, WarmpixError
from warmpix.ops.resize.spec import Filter
from warmpix.settings import (
    ClusterSettings,
    DecodeSettings,
    EngineSettings,
    ServiceSettings,
    Settings,
)
from warmpix.sources.keys import Mode, Options

S = TypeVar("S", bound=Settings)

_CLUSTER_SETTINGS = (ClusterSettings, ServiceSettings, EngineSettings)


def _add_flags(parser: argparse.ArgumentParser, kind: type[Settings]) -> None:
    for name, field in kind.model_fields.items():
        if field.description is None:
            continue
        default = "" if field.default_factory or field.default is None else f" [{field.default}]"
        parser.add_argument(f"--{name.replace('_', '-')}", help=f"{field.description}{default}")


def _read_flags(args: argparse.Namespace, kind: type[S]) -> S:
    return kind.load(**{name: getattr(args, name, None) for name in kind.model_fields})


def _colour(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected RED,GREEN,BLUE, not {text!r}") from None


def _add_option_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--no-exif", dest="exif", action="store_false", help="do not turn images upright")
    add("--allow-truncated", action="store_true", help="take what there is of a cut file")
    add("--background", type=_colour, metavar="R,G,B", help="the colour behind transparent pixels")
    add(
        "--mode",
        type=_mode,
        choices=get_args(Mode),
        default="RGB",
        help="unchanged keeps grey, palette indices and alpha [RGB]",
    )


def _read_options(args: argparse.Namespace) -> Options:
    size, filter = (getattr(args, name, None) for name in ("store_size", "store_filter"))
    return Options(args.exif, size, args.allow_truncated, args.background, filter, args.mode)


def _serve(args: argparse.Namespace) -> int:
    from warmpix.service.server.run import serve  # FastAPI is slow to import

    serve(_read_flags(args, EngineSettings), _read_flags(args, ServiceSettings))
    return 0


def _cluster(args: argparse.Namespace) -> int:
    from warmpix.cluster import command
    from warmpix.cluster.config import ClusterConfig

    names = [name for kind in _CLUSTER_SETTINGS for name in kind.model_fields]
    plan = ClusterConfig.load(**{name: getattr(args, name, None) for name in names})
    if args.stop:
        command.stop(plan)
    else:
        command.run(plan, args.detach)
    return 0


def _warm(args: argparse.Namespace) -> int:
    from warmpix.cli.warm import warm

    with warmpix.Client(args.url) as client:
        return warm(args.folder, client, _read_options(args))


def _decode(args: argparse.Namespace) -> int:
    from warmpix.cli.convert.job import convert
    from warmpix.cli.convert.outputs import Recipe
    from warmpix.cli.convert.plan import plan

    sizes = {name: getattr(args, name) for name in ("resize", "fit", "crop")}
    transform = warmpix.Transform(**sizes, filter=args.filter)
    recipe = Recipe(transform, _read_options(args), args.quality)
    settings = _read_flags(args, DecodeSettings)
    planned = plan(args.sources, args.output, args.format)
    with unwinding_on_termination(), warmpix.Engine(**dict(settings)) as engine:
        return convert(engine, planned, recipe, args.resume, args.failures)


def _preset(args: argparse.Namespace) -> int:
    from warmpix.cli.presets import print_presets

    return print_presets(args.models)


def _doctor(args: argparse.Namespace) -> int:
    from warmpix.cli.doctor import doctor

    return doctor(_read_flags(args, EngineSettings), args.arch)


def _run(args: argparse.Namespace) -> int:
    from warmpix.cli.run import run

    run(args.words, args.is_module, [name for name in ("report", "check") if getattr(args, name)])


def _word(text: str) -> str:
    return text.strip().lower()


def _mode(text: str) -> str:
    return "RGB" if _word(text) == "rgb" else _word(text)


def _sides(text: str) -> int | tuple[int, int]:
    try:
        return parse_size(_word(text).replace(" ", ""))
    except InvalidArgumentError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _add_decode_flags(decode: argparse.ArgumentParser) -> None:
    add = decode.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="an image, a tar shard, or a folder of either")
    add("-o", "--output", type=Path, default=".", help="a folder, or one file's name [.]")
    add("--format", type=_word, choices=("npy", "png", "jpeg", "jpg", "raw"), help="[npy]")
    add("--quality", type=int, choices=range(1, 101), default=95, metavar="N", help="of JPEG [95]")
    add("--resize", type=_sides, help="the shorter side, or HEIGHT,WIDTH")
    add("--fit", type=_sides, help="shrink to fit inside a side, or HEIGHT,WIDTH; never enlarge")
    add("--crop", type=_sides, help="a centre crop: a side, or HEIGHT,WIDTH")
    add("--filter", type=_word, choices=get_args(Filter), default="bilinear", help="[bilinear]")
    add("--resume", action="store_true", help="keep the outputs that are finished")
    add("--failures", metavar="FILE", help="list what failed there too, as JSON lines")
    _add_option_flags(decode)
    _add_flags(decode, DecodeSettings)


def _add_run_flags(run: argparse.ArgumentParser) -> None:
    add = run.add_argument
    add("--report", action="store_true", help="print at exit which images stayed on the host")
    add("--check", action="store_true", help="compare the first batches with the plain program's")
    add("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for python -m")
    add("words", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="with its own arguments")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="warmpix", description=warmpix.__doc__)
    parser.add_argument("--version", action="version", version=warmpix.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run = commands.add_parser(
        "run",
        help="run a PyTorch program, with its loaders' images made on the GPU",
        usage="%(prog)s [-h] [--report] [--check] (SCRIPT | -m MODULE) ...",
        allow_abbrev=False,
    )
    _add_run_flags(run)
    run.set_defaults(run=_run)
    serve = commands.add_parser(
        "serve",
        help="run the REST service",
        epilog="Each flag is also a variable: --cache-size is WARMPIX_CACHE_SIZE.",
    )
    _add_flags(serve, ServiceSettings)
    _add_flags(serve, EngineSettings)
    serve.set_defaults(run=_serve)
    cluster = commands.add_parser(
        "cluster", help="run the service over many GPUs or hosts, on Ray", epilog=serve.epilog
    )
    ending = cluster.add_mutually_exclusive_group()
    ending.add_argument("--detach", action="store_true", help="with --address: deploy, and exit")
    ending.add_argument("--stop", action="store_true", help="with --address: remove it again")
    for kind in _CLUSTER_SETTINGS:
        _add_flags(cluster, kind)
    cluster.set_defaults(run=_cluster)
    warm = commands.add_parser("warm", help="fill a running service from a folder")
    warm.add_argument("folder", metavar="DIR")
    url, port = (os.environ.get(f"WARMPIX_{name}", "").strip() for name in ("URL", "PORT"))
    url = url or f"http://127.0.0.1:{port or 8000}"
    warm.add_argument("--url", default=url, help=f"http://HOST:PORT or unix:///PATH [{url}]")
    warm.add_argument("--store-size", type=int, help="scale images down to this shorter side")
    warm.add_argument("--store-filter", type=_word, help="how, such as torch.bicubic [bilinear]")
    _add_option_flags(warm)
    warm.set_defaults(run=_warm)
    decode = commands.add_parser("decode", help="convert files, folders and shards, with no server")
    _add_decode_flags(decode)
    decode.set_defaults(run=_decode)
    preset = commands.add_parser("preset", help="print models' transforms, as a file for --presets")
    preset.add_argument(
        "models", nargs="+", metavar="[NAME=]MODEL", help="of timm or Hugging Face, or a folder"
    )
    preset.set_defaults(run=_preset)
    doctor = commands.add_parser("doctor", help="check the installation, and say how to mend it")
    for name in ("device", "decoder"):
        doctor.add_argument(f"--{name}", help=EngineSettings.model_fields[name].description)
    doctor.add_argument(
        "--arch", type=int, metavar="N", help="compile every kernel for sm_N; needs no GPU"
    )
    doctor.set_defaults(run=_doctor)
    return parser


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    printed = io.StringIO()  # argparse ignores a failure to print its help
    try:
        with redirect_stdout(printed):
            return _parser().parse_args(argv)
    finally:
        if text := printed.getvalue():
            output(text)


@forgiving_streams()
def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _arguments(argv)
        status: int = args.run(args)
    except WarmpixError as error:
        remark(f"warmpix: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return status
