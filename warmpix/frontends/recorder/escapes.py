"""Tells from a function's source whether an array that it makes could reach unknown code.

C code, such as OpenCV's, reads an array's memory unasked, so no true array can be lazy. A stand-in
is given only to a function that does no more than index it, compute with it, and hand it to NumPy,
or to what makes a tensor or an image of it, or return it to a function that does no more. Any doubt
counts as an escape.
"""

import ast
import functools
import inspect
import itertools
import linecache
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Literal

_PLAIN_ATTRIBUTES = {"shape", "ndim", "dtype", "size"}
_FUNCTIONS = ast.FunctionDef | ast.Lambda

# Tells of a function that is given a stand-in whether it may return one. None if it is unknown.
Judge = Callable[[Any], bool | None]
_Fate = Literal["stays", "is returned", "escapes"]


class _Escapes(Exception):
    pass


class _Flow:
    """Follows the value of the call `source` through a function's names. `live` may hold it."""

    def __init__(self, source: ast.Call, frame: FrameType, judge: Judge) -> None:
        self._source, self._frame, self._judge = source, frame, judge
        self._locals = set(frame.f_code.co_varnames) - set(frame.f_code.co_cellvars)
        self._ever: set[str] = set()
        self._at_jumps: set[str] = set()
        self.is_returned = False

    def _function(self, name: ast.expr) -> Any:
        """Finds a global, or a member of a global module."""
        if isinstance(name, ast.Attribute):
            owner = self._function(name.value)
            return vars(owner).get(name.attr) if isinstance(owner, ModuleType) else None
        code = self._frame.f_code
        if not isinstance(name, ast.Name) or name.id in code.co_varnames + code.co_freevars:
            return None
        return self._frame.f_globals.get(name.id, self._frame.f_builtins.get(name.id))

    def _any(self, nodes: Iterable[ast.AST], live: set[str]) -> bool:
        return any([self.holds(node, live) for node in nodes])  # noqa: C419

    def holds(self, node: ast.AST, live: set[str]) -> bool:
        """Tells whether an expression may be a stand-in."""
        if isinstance(node, ast.Name):
            return node.id in live and isinstance(node.ctx, ast.Load)
        if isinstance(node, ast.Call):
            return self._call(node, live) | (node is self._source)
        inner = self._any(ast.iter_child_nodes(node), live)
        if isinstance(node, ast.Attribute):
            return inner and not (node.attr in _PLAIN_ATTRIBUTES and isinstance(node.ctx, ast.Load))
        if isinstance(node, ast.Subscript):
            if self.holds(node.slice, live) and not self.holds(node.value, live):
                raise _Escapes
            return inner and isinstance(node.ctx, ast.Load)
        if inner and not isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare | ast.IfExp):
            raise _Escapes
        return inner

    def _call(self, call: ast.Call, live: set[str]) -> bool:
        given = [*call.args, *[keyword.value for keyword in call.keywords]]
        members = [getattr(one, "elts", [one]) for one in given]  # NumPy takes lists of arrays
        is_method = self.holds(call.func, live)
        if not self._any(itertools.chain(*members), live) or is_method:
            return is_method
        if (returns_one := self._judge(self._function(call.func))) is None:
            raise _Escapes
        return returns_one

    def _assign(self, target: ast.expr, holds: bool, live: set[str]) -> set[str]:
        if not isinstance(target, ast.Name):
            if self.holds(target, live) or holds:
                raise _Escapes
            return live
        if holds and target.id not in self._locals:
            raise _Escapes
        self._ever |= {target.id} if holds else set()
        return live | {target.id} if holds else live - {target.id}

    def run(self, block: Iterable[ast.AST], live: set[str]) -> set[str]:
        for statement in block:
            live = self._step(statement, live)
        return live

    def _step(self, node: ast.AST, live: set[str]) -> set[str]:
        if isinstance(node, ast.Assign):
            holds = self.holds(node.value, live)
            return functools.reduce(
                lambda now, to: self._assign(to, holds, now), node.targets, live
            )
        if isinstance(node, ast.AugAssign):
            was = isinstance(node.target, ast.Name) and node.target.id in live
            return self._assign(node.target, self.holds(node.value, live) | was, live)
        if isinstance(node, ast.If):
            self.run([node.test], live)
            return self.run(node.body, live) | self.run(node.orelse, live)
        if isinstance(node, ast.With):
            return self.run([*node.items, *node.body], live)
        if isinstance(node, ast.For | ast.While):
            head, before = node.iter if isinstance(node, ast.For) else node.test, None
            while live != before:
                before, live = live, live | self.run([head, *node.body], live) | self._at_jumps
            return live | self.run(node.orelse, live)
        if isinstance(node, ast.Try):
            live = self.run([*node.body, *node.orelse], live)
            for handler in node.handlers:
                live = live | self.run(handler.body, set(self._ever))
            return live | self.run(node.finalbody, set(self._ever)) if node.finalbody else live
        if isinstance(node, ast.Return) and node.value:
            self.is_returned |= self.holds(node.value, live)
        elif self.holds(node, live):
            raise _Escapes
        if isinstance(node, ast.Break | ast.Continue):
            self._at_jumps |= live
        return set() if isinstance(node, ast.Return | ast.Raise) else live


@functools.lru_cache(16)
def _tree(source: str) -> ast.AST:
    return ast.parse(source)


def _find(node: ast.AST, end: Any, function: Any = None) -> tuple[ast.Call, Any] | None:
    """Finds the call that ends there, and the function that it is in."""
    if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == end:
        return node, function
    function = node if isinstance(node, _FUNCTIONS) else function
    inner = (_find(child, end, function) for child in ast.iter_child_nodes(node))
    return next(filter(None, inner), None)


def _fate(frame: FrameType, judge: Judge, callee: CodeType | None) -> _Fate:
    """Follows the value of a frame's call, which is of `callee` if that returns a stand-in."""
    code = frame.f_code
    _, line, _, column = list(code.co_positions())[frame.f_lasti // 2]
    try:
        tree = _tree("".join(linecache.getlines(code.co_filename, frame.f_globals)))
        call, function = _find(tree, (line, column)) or (None, None)
        if call is None or getattr(function, "name", "<lambda>") != code.co_name or not function:
            return "escapes"
        flow = _Flow(call, frame, judge)
        called = flow._function(call.func)
        if callee:
            is_direct = type(called) is FunctionType and called.__code__ is callee
        else:
            is_direct = bool(judge(called)) or getattr(call.func, "attr", "") == "numpy"
        if not is_direct:  # C code, such as `map`, may have made the call
            return "escapes"
        flow.run([function.body] if isinstance(function, ast.Lambda) else function.body, set())
    except (_Escapes, SyntaxError, ValueError):
        return "escapes"
    if not flow.is_returned:
        return "stays"
    return "escapes" if code.co_flags & inspect.CO_GENERATOR else "is returned"


_known: dict[tuple[CodeType, int, CodeType | None], _Fate] = {}


def stays_within(frame: FrameType | None, judge: Judge, callee: CodeType | None = None) -> bool:
    """Tells whether the call that a frame is making may be answered with a stand-in."""
    if frame is None:
        return False
    if (key := (frame.f_code, frame.f_lasti, callee)) not in _known:
        _known[key] = _fate(frame, judge, callee)
    if _known[key] == "is returned":
        return stays_within(frame.f_back, judge, frame.f_code)
    return _known[key] == "stays"
