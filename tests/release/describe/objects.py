"""Python objects as their users see them. Where one is defined is no part of that."""

import dataclasses
import functools
import inspect
import typing

_PROTOCOLS = (
    "__array__",
    "__contains__",
    "__cuda_array_interface__",
    "__dlpack__",
    "__dlpack_device__",
    "__enter__",
    "__exit__",
    "__iter__",
    "__len__",
)


def describe_value(value):
    if dataclasses.is_dataclass(value):
        return {f.name: describe_value(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return repr(value)


def describe_signature(function):
    """Keyword-only parameters have no order, and `*args` and `**options` no name."""
    described = {}
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        name, facts = parameter.name, {"kind": parameter.kind.description}
        if parameter.kind <= parameter.VAR_POSITIONAL:
            facts["position"] = position
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            name = "*" if parameter.kind is parameter.VAR_POSITIONAL else "**"
        elif parameter.default is parameter.empty:
            facts["required"] = True
        else:
            facts["default"] = describe_value(parameter.default)
        described[name] = facts
    return described


def _describe_member(kind, name):
    member = getattr(kind, name, None)
    if not inspect.isroutine(member) or isinstance(member, functools.cached_property):
        return "attribute"
    on_class = isinstance(inspect.getattr_static(kind, name), classmethod | staticmethod)
    return {"class method" if on_class else "method": describe_signature(member)}


def describe_class(kind, example=None, constructed=True):
    """`example` shows the attributes that only instances have."""
    foreign = [base for base in kind.__mro__ if not base.__module__.startswith("warmpix")]
    names = set(dir(kind)) | set(dir(example) if example is not None else ())
    own = [n for n in names if n[0] != "_" and not any(hasattr(base, n) for base in foreign)]
    described = {
        "bases": sorted(base.__name__ for base in kind.__mro__[1:-1] if base.__name__[0] != "_"),
        "members": {name: _describe_member(kind, name) for name in own},
        "protocols": [name for name in _PROTOCOLS if name in names],
    }
    if issubclass(kind, Exception):
        described |= {"code": kind.code, "status": kind.status}
    elif constructed:
        described["constructor"] = describe_signature(kind)
    if issubclass(kind, tuple):  # one more field would break whoever unpacks it
        described["fields"] = ", ".join(kind._fields)
    return described


def describe_other(thing):
    if typing.get_origin(thing) is typing.Literal:
        return {"choices": list(typing.get_args(thing))}
    if typing.get_origin(thing):
        return "type"
    if callable(thing):
        return {"function": describe_signature(thing)}
    return {"value": describe_value(thing)}
