"""The import paths, and what is found at each."""

import ast
import importlib
import inspect
import typing

import warmpix
from tests.release import snapshot
from tests.release.describe.objects import describe_class, describe_other
from tests.release.describe.shapes import shape_of
from tests.support.images import jpeg
from warmpix.settings import Settings

# Only warmpix makes the arrays. Key takes what str takes, and settings are a part of their own.
_WITHOUT_CONSTRUCTOR = (warmpix.Tensor, warmpix.Key, Settings)


def _defined_names(module):
    """Not those that it merely imports."""
    for statement in ast.parse(inspect.getsource(module)).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    yield node.id


def _public_names(module):
    """A name that is pinned stays public, even if the module has come to import it."""
    names = {*_defined_names(module), *getattr(module, "__all__", ())}
    for part in snapshot.load()["surface"].values():
        names.update(part.get(module.__name__, ()))
    return [name for name in names if name[0] != "_"]


def _describe_module(path, *names, examples=()):
    """All of it, unless names are given."""
    module, described = importlib.import_module(path), {}
    for name in names or _public_names(module):
        thing = getattr(module, name, None)
        if thing is None or isinstance(thing, typing.TypeVar):
            continue
        if path != "warmpix" and getattr(warmpix, name, None) is thing:
            described[name] = f"warmpix.{name}"
        elif inspect.isclass(thing):
            example = next((e for e in examples if type(e) is thing), None)
            constructed = not issubclass(thing, _WITHOUT_CONSTRUCTOR)
            described[name] = describe_class(thing, example, constructed)
        else:
            described[name] = describe_other(thing)
    return {path: described}


def describe_core():
    data = jpeg(0)
    with warmpix.Engine("cpu", "8MiB") as engine, engine.get(data) as lease:
        examples = [engine, lease, *engine.read([data]), engine.batch([data])]
        examples += [warmpix.Transform(), warmpix.RandomBoxes([0])]
        return {
            "__all__": sorted(warmpix.__all__),
            "__version__": shape_of(warmpix.__version__),
            "Engine.stats()": shape_of(engine.stats()),
            **_describe_module("warmpix", examples=examples),
            **_describe_module("warmpix.errors"),
            **_describe_module("warmpix.settings"),
            **_describe_module("warmpix.transform.spec"),
            **_describe_module("warmpix.service.app", "create_app"),
            **_describe_module("warmpix.cli", "main"),
        }


def describe_loader():
    from warmpix.torch import ImageLoader

    with warmpix.Engine("cpu", "8MiB") as engine:
        return _describe_module("warmpix.torch", examples=[ImageLoader([("a.jpg", 0)], engine)])


def describe_deployment():
    return _describe_module("warmpix.cluster.deploy", "build")
