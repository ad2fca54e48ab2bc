"""Rules for the source that no run would show to be broken."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = sorted([*ROOT.glob("mappo/**/*.py"), *ROOT.glob("envs/mappo_envs/**/*.py")])
BYTECODE = {"co_code", "co_consts", "co_names"}
KNOWN = {
    "mappo/run/function_source.py",  # tells functions apart whose source Python has not kept
}
COMPARING = {"startswith", "endswith"}


def guesses(text):
    """The lines that read bytecode, or that decide by a module's path in a string."""
    return sorted({node.lineno for node in ast.walk(ast.parse(text)) if is_guess(node)})


def is_guess(node):
    match node:
        case ast.Import(names=names):
            return any(x.name == "dis" for x in names)
        case ast.ImportFrom(module=module):
            return module == "dis"
        case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name in BYTECODE
        case ast.Compare(left=left, comparators=others):
            sides = [left, *others]
        case ast.Call(func=ast.Attribute(attr=name, value=left), args=others) if name in COMPARING:
            sides = [left, *others]
        case _:
            return False
    return any(map(reads_module, sides)) and any(map(is_text, sides))


def reads_module(node):
    names = (getattr(x, "attr", None) or getattr(x, "value", None) for x in ast.walk(node))
    return "__module__" in names


def is_text(node):
    match node:
        case ast.Constant(value=str()) | ast.JoinedStr():
            return True
        case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
            return any(map(is_text, items))
        case ast.Name(id=name):
            return name.isupper()  # a constant
    return False


def test_nothing_reads_bytecode_or_decides_by_a_modules_path():
    found = {x.relative_to(ROOT).as_posix(): guesses(x.read_text("utf-8")) for x in FILES}
    assert found and {name: x for name, x in found.items() if x and name not in KNOWN} == {}


@pytest.mark.parametrize(
    "line",
    [
        "import dis",
        "from dis import get_instructions",
        "f.__code__.co_code",
        "x.__module__ != 'mappo.callbacks'",
        "type(x).__module__.startswith(('mappo.', 'torch.'))",
        "getattr(x, '__module__', '').partition('.')[0] in _OURS",
        "'._' in x.__module__",
    ],
)
def test_each_kind_of_guess_is_found(line):
    assert guesses(f"x.__module__ == module.__name__\n{line}") == [2]
