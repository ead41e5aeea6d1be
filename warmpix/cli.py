"""The `warmpix` command."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from typing import TypeVar

import warmpix
from warmpix.errors import WarmpixError
from warmpix.settings import EngineSettings, ServiceSettings, Settings

S = TypeVar("S", bound=Settings)


def _add_flags(parser: argparse.ArgumentParser, kind: type[Settings]) -> None:
    for name, field in kind.model_fields.items():
        if field.description is None:
            continue
        default = "" if field.default_factory or field.default is None else f" [{field.default}]"
        parser.add_argument(f"--{name.replace('_', '-')}", help=f"{field.description}{default}")


def _read_flags(args: argparse.Namespace, kind: type[S]) -> S:
    return kind.load(**{name: getattr(args, name, None) for name in kind.model_fields})


def _serve(args: argparse.Namespace) -> int:
    from warmpix.service.server import serve  # FastAPI is slow to import

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("uvicorn").setLevel(logging.WARNING)
    serve(_read_flags(args, EngineSettings), _read_flags(args, ServiceSettings))
    return 0


def _warm(args: argparse.Namespace) -> int:
    from warmpix.warm import warm

    with warmpix.Client(args.url) as client:
        return warm(args.folder, client, args.exif, args.store_size)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="warmpix", description=warmpix.__doc__)
    parser.add_argument("--version", action="version", version=warmpix.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    serve = commands.add_parser(
        "serve",
        help="run the REST service",
        epilog="Each flag is also a variable: --cache-size is WARMPIX_CACHE_SIZE.",
    )
    _add_flags(serve, ServiceSettings)
    _add_flags(serve, EngineSettings)
    serve.set_defaults(run=_serve)
    warm = commands.add_parser("warm", help="fill a running service from a folder")
    warm.add_argument("folder", metavar="DIR")
    url = (
        os.environ.get("WARMPIX_URL")
        or f"http://127.0.0.1:{os.environ.get('WARMPIX_PORT') or 8000}"
    )
    warm.add_argument("--url", default=url, help=f"http://HOST:PORT or unix:///PATH [{url}]")
    warm.add_argument("--store-size", type=int, help="scale images down to this shorter side")
    warm.add_argument(
        "--no-exif", dest="exif", action="store_false", help="do not turn images upright"
    )
    warm.set_defaults(run=_warm)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        status: int = args.run(args)
    except WarmpixError as error:
        print(f"warmpix: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
