"""Config files as people write them."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from mappo.config import Config
from mappo.errors import UsageError

TEXT = "name: café\nsteps: 2e6\nppo:\n  lr: 3e-4\nmodel.memory: GRU\nenv:\n  kwargs: {N: 1_000}\n"
VALUES = {"name": "café", "steps": 2e6, "ppo.lr": 3e-4, "model.memory": "gru", "env.kwargs.N": 1000}
BOMB = "[&a0 [x, x], " + ", ".join(f"&a{i + 1} [*a{i}, *a{i}, *a{i}]" for i in range(18)) + "]"
MERGES = ", ".join(f"&a{i + 1} {{<<: [*a{i}, *a{i}], k{i}: 1}}" for i in range(200))
MERGE_BOMB = f"[&a0 {{x: 1}}, {MERGES}]"
quick = settings(max_examples=80, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mes réglages lr=1 ")

    def write_and_load(content, name="my.yaml"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Config.load(str(folder / name))

    return write_and_load


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_encodings_and_line_endings(load, encoding, newline):
    assert load(TEXT.replace("\n", newline).encode(encoding)) == Config(**VALUES)


def test_no_break_spaces_from_a_web_page(load):
    pasted = TEXT.replace("  ", "\xa0\xa0").replace("steps: ", "steps:\xa0")
    assert load(pasted) == Config(**VALUES)


def test_json_with_tabs_and_escapes(load):
    values = VALUES | {"run_dir": "🙂"}
    assert load(json.dumps(values, indent="\t"), "my.json") == Config(**values)


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "ppo:\nenv:\n  kwargs:\nmodel: {}\n"])
def test_empty_files_and_sections_give_the_defaults_under_the_files_name(load, text):
    assert load(text) == Config(name="my")


def test_anchors_merges_and_dotted_entries(load):
    text = "env.kwargs.c: 3\nenv:\n  kwargs:\n    a: &a {x: 1, y: 1}\n    b: {<<: *a, y: 2}\n"
    assert load(text).env.kwargs == {"a": {"x": 1, "y": 1}, "b": {"x": 1, "y": 2}, "c": 3}


def test_an_earlier_merge_wins_and_an_anchor_may_be_reused(load):
    text = "env.kwargs:\n  a: &a {x: 1}\n  b: &b {x: 2, y: 2}\n  c: {<<: [*a, *b]}\n"
    kwargs = load(text + "  d: {<<: *a, <<: *b}\n  e: [&a 5, *a]\n---\n").env.kwargs
    assert kwargs["c"] == kwargs["d"] == {"x": 1, "y": 2}
    assert kwargs["e"] == [5, 5]


def test_a_chain_of_merges_is_not_nesting(load):
    chain = "".join(f"  a{i + 1}: &a{i + 1} {{<<: *a{i}}}\n" for i in range(30))
    assert load("env.kwargs:\n  a0: &a0 {x: 1}\n" + chain).env.kwargs["a30"] == {"x": 1}


def test_off_is_a_choice_though_other_yaml_tools_take_it_for_false(load):
    config = Config(name="my", replay=False)
    assert config.replay == "off"
    assert config == Config(name="my").replace("replay=off") == load(config.to_yaml())
    assert config == load("replay: off\n") == load(yaml.safe_dump(yaml.safe_load("replay: off")))
    with pytest.raises(UsageError, match="auto, all or off"):
        load("replay: null\n")


def test_a_run_folder_gives_its_config(tmp_path):
    with pytest.raises(UsageError, match=r"no config\.yaml"):
        Config.load(tmp_path)
    (tmp_path / "config.yaml").write_text(Config(seed=3).to_yaml(), encoding="utf-8")
    assert Config.load(tmp_path, "steps=9") == Config(seed=3, steps=9)


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("steps: 1\nseed: 1\nsteps: 2\n", 3, "steps is given twice, first on line 1"),
        ("ppo.lr: 1\nppo:\n  lr: 2\n", 3, "ppo.lr is given twice, first on line 1"),
        ("env:\n  kwargs:\n    N: 1\nenv.kwargs.N: 2\n", 4, "given twice, first on line 3"),
        ("groups.a: x\ngroups: shared\n", 2, "groups is given twice"),
        ("ppo:\n\tlr: 1\n", 2, "tab"),
        ("seed: 1\nsteps 5\nname: x\n", 2, "a space after the colon"),
        ("steps=5\n", 1, "`key: value`"),
        ("seed: 1\n  steps: 5\n", 2, "indentation"),
        ("model:\n  hidden: [1, 2\nseed: 1\n", 3, "opens on line 2"),
        ("groups:\n  a: [*_0]\n", 2, "quotes"),
        ('seed: 1\nrun_dir: "C:\\Users"\n', 2, "single quotes"),
        ("seed: 1\n---\nseed: 2\n", 3, "second document"),
        ("seed: 1\nname: \x07\n", 2, "U+0007"),
        ("seed: 1\nname: é\n".encode("cp1252"), 2, "Save the file as UTF-8"),
        ("ppo:\n  lr: 1\n  gamma: 1.5\n", 3, "ppo.gamma must be a number >= 0 and <= 1"),
        ("fixed:\n  a: random\n  b: [x]\n", 3, "fixed.b must be text"),
        ("seed: 1\nmodle:\n  chunk: 5\n", 2, "Did you mean model?"),
        ("model:\n  fcnet_hiddens: [1]\n", 2, "here use model.hidden"),
        ("training:\n  ppo_epoch: 5\n", 1, "here use ppo.epochs"),
        ("name: !!python/object/apply:os.getcwd []\n", 1, "tag !!python/object"),
        (f"env.kwargs.x: {BOMB}\n", 1, "limit of 10,000 values"),
        (f"env.kwargs.x: [&a {'x' * 9000}{', *a' * 40}]\n", 1, "256 KiB"),
        (f"env.kwargs.x: {MERGE_BOMB}\n", 1, "limit of 10,000 values"),
        ("seed: 1\nppo: {<<: 5}\n", 2, "<< merges mappings only"),
        ("seed: 1\n[a]: 5\n", 2, "a key must be text"),
        ('seed: 1\nname: "\\U99999999"\n', 2, "single quotes"),
        ("env.kwargs.x: &a [*a]\n", 1, "no &a is complete"),
        ("env.kwargs.x: " + "[" * 50_000, 1, "deeper than 20 levels"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_names_its_file_and_line(load, text, line, message):
    with pytest.raises(UsageError) as caught:
        load(text)
    assert f"my.yaml, line {line}: " in str(caught.value)
    assert message in str(caught.value)


def test_the_limits_hold_for_files_words_and_python_values(load):
    with pytest.raises(UsageError, match="larger than 256 KiB"):
        load("#" * 300_000)
    with pytest.raises(UsageError, match="limit of 10,000 values"):
        Config.load(f"env.kwargs.x={BOMB}")
    with pytest.raises(UsageError, match="deeper than 20 levels"):
        Config.load("env.kwargs" + ".x" * 5000 + "=1")
    loop = []
    loop.append(loop)
    with pytest.raises(UsageError, match="plain values"):
        Config(**{"env.kwargs.x": loop})


def test_saved_accents_are_readable():
    assert "name: café\n" in Config(name="café").to_yaml()


tricky = st.sampled_from(["None", "none", "1e3", "007", "no", "a,b", "a.b", "<<", "*", "nan", "="])
texts = tricky | st.text(min_size=1).filter(lambda text: "\0" not in text)
plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(texts, inner),
    max_leaves=5,
)


@quick
@given(texts, st.dictionaries(texts, plain, max_size=3), st.floats(1e-30, 1e30))
def test_any_config_survives_saving(load, text, kwargs, lr):
    env = {"kwargs": kwargs, "metrics": [text]}
    config = Config(name=text, groups={text: [text]}, fixed={text: text}, env=env, ppo={"lr": lr})
    assert repr(load(config.to_yaml())) == repr(config)


@quick
@given(st.integers(0, len(TEXT)), st.text(":-[]{},&*!?|>'\"%\\#\t\n .0ae<", max_size=5))
def test_any_slip_of_the_hand_loads_or_is_explained(load, place, slip):
    try:
        load(TEXT[:place] + slip + TEXT[place:])
    except UsageError as error:
        assert "my.yaml, line " in str(error)
