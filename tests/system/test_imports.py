import json
import sys
from pathlib import Path

import pytest

from mappo.errors import UsageError
from mappo.system.imports import load_object, object_name


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into an empty current folder, and forgets their modules afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [p for p in sys.path if p not in ("", ".")])

    def write(name, text=""):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)

    yield write
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__")):
            del sys.modules[name]


def test_a_package_in_the_current_folder_is_one_module_by_either_form(write):
    write("envs/__init__.py")
    write("envs/sizes.py", "SIDE = 4")
    write("envs/grid.py", "from .sizes import SIDE\nclass Grid:\n    side = SIDE")
    assert load_object("envs/grid.py:Grid") is load_object("envs.grid:Grid")
    assert load_object("envs.grid:Grid.side") == 4


def test_a_file_imports_its_neighbours_and_is_loaded_once(write):
    write("mes modèles/neighbour.py", "WIDTH = 3")
    write("mes modèles/my net.py", "from neighbour import WIDTH\nclass Net:\n    width = WIDTH")
    net = load_object("mes modèles/my net.py:Net")
    assert net.width == 3
    assert load_object(f"{Path.cwd()}/mes modèles/../mes modèles/my net.py:Net") is net
    assert object_name(net) == "mes modèles/my net.py:Net"


def test_files_of_one_name_stay_apart_and_replace_no_module(write):
    write("a/json.py", "VALUE = 1")
    write("b/json.py", "VALUE = 2")
    assert [load_object(f"{folder}/json.py:VALUE") for folder in "ab"] == [1, 2]
    assert sys.modules["json"] is json


def test_an_installed_object_is_named_by_its_module():
    assert load_object(object_name(json.JSONDecoder)) is json.JSONDecoder
    assert object_name(json.JSONDecoder) == "json.decoder:JSONDecoder"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("network.py:Encodr", "Did you mean 'Encoder'"),
        ("network.py:Zzz", "It defines Encoder"),
        ("netwrk.py:Encoder", "Did you mean 'network.py'"),
        ("netwrk:Encoder", "Did you mean 'network'"),
        ("json.decodr:JSONDecoder", "Did you mean 'decoder'"),
        ("network.py", "not an import string"),
        ("network.Encoder", "not an import string"),
        (r"C:\models\net.py:Encoder", r"There is no file .*C:\\models\\net.py"),
    ],
)
def test_a_wrong_name_gets_the_nearest_right_one(write, text, words):
    write("network.py", "class Encoder: ...")
    with pytest.raises(UsageError, match=words):
        load_object(text)


@pytest.mark.parametrize("text", ["broken.py:x", "broken:x"])
def test_a_fault_inside_the_users_file_keeps_its_traceback(write, text):
    write("broken.py", "import a_package_that_is_not_there")
    with pytest.raises(ModuleNotFoundError) as caught:
        load_object(text)
    assert caught.traceback[-1].path.name == "broken.py"
