"""What the source of a user's function says: its text, and the outer variables that it reads."""

import ast
import linecache
import marshal
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
# The methods by which a list, a dict, a set or a deque is changed.
_CHANGING = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "sort"}
_CHANGING |= {"pop", "popleft", "popitem", "remove", "discard", "clear"}


@dataclass(frozen=True)
class FunctionSource:
    text: str | None  # without comments and layout; None if Python has not kept the source
    content: bytes  # differs wherever the code does
    reads: frozenset[str]  # outer names, with the attributes that are taken of them: `args.size`
    changes: frozenset[str]  # the attributes that it sets, and the containers that it changes


def function_source(code: CodeType) -> FunctionSource:
    return _function_source(code, code.co_filename)  # equal code may stand in two files


@lru_cache(maxsize=1024)  # also so that a file which is edited later still counts as it was run
def _function_source(code: CodeType, file: str) -> FunctionSource:
    node = _definition(code, "".join(linecache.getlines(file)))
    if node is None:  # as for a script on the standard input
        content = marshal.dumps(code.replace(co_firstlineno=1, co_linetable=b""), 2)
        names = frozenset((*code.co_names, *code.co_freevars))
        return FunctionSource(None, content, names, names if names & _CHANGING else frozenset())
    text, nodes = ast.unparse(node), list(ast.walk(node))
    bound = {x.arg for x in nodes if isinstance(x, ast.arg)}
    bound |= {x.id for x in nodes if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Load)}
    inner = {id(x.value) for x in nodes if isinstance(x, ast.Attribute)}
    outermost = (x for x in nodes if isinstance(x, ast.Name | ast.Attribute) and id(x) not in inner)
    reads = {name for name in map(_dotted, outermost) if name.partition(".")[0] not in bound}
    return FunctionSource(text, text.encode(), frozenset(reads - {""}), frozenset(_changed(nodes)))


def _changed(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Attribute(ctx=ast.Store()):
                yield _dotted(node) or f"type(self).{node.attr}"
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                yield _container(node)
            case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method in _CHANGING:
                yield _container(owner)


def _container(node: ast.expr) -> str:
    """`log` of `log[seed]`."""
    return _container(node.value) if isinstance(node, ast.Subscript) else _dotted(node)


def _dotted(node: ast.AST) -> str:
    """Empty unless it is a name, or attributes of one."""
    if isinstance(node, ast.Attribute):
        return (owner := _dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _definition(code: CodeType, source: str) -> Definition | None:
    """Of several lambdas on a line, the one that spans the code's positions."""
    places = [
        place
        for line, end_line, column, end_column in code.co_positions()
        if end_column
        for place in ((line, column), (end_line, end_column))
    ]
    found = [
        node
        for node in _definitions(source).get(code.co_firstlineno, ())
        if getattr(node, "name", "<lambda>") == code.co_name
        and len(node.args.posonlyargs + node.args.args) == code.co_argcount
        and (not isinstance(node, ast.Lambda) or all(_spans(node, x) for x in places))
    ]
    return found[0] if len(found) == 1 else None


def _spans(node: ast.Lambda, place: tuple[int | None, int | None]) -> bool:
    return (node.lineno, node.col_offset) <= place <= (node.end_lineno, node.end_col_offset)


@lru_cache(maxsize=16)
def _definitions(source: str) -> dict[int, list[Definition]]:
    """By the line on which each starts."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # it is being edited
        return {}
    found: dict[int, list[Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            first = [*getattr(node, "decorator_list", ()), node][0]
            found.setdefault(first.lineno, []).append(node)
    return found
