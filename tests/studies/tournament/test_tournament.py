import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from mappo import Policy, evaluate
from mappo.cli import main
from mappo.inference.match import Match
from tests.inference.test_evaluation import Staggered
from tests.studies.tournament.games import HERE, Numbers
from tests.support.games import HERE as MODELS
from tests.support.games import Counting, lively_policy, train

pytestmark = pytest.mark.filterwarnings("ignore:All .* episodes so far lasted one step")

NUMBERS = f"env.id={HERE}:Numbers"
ZERO, ONE, TWO, BY_PLACE = (f"{HERE}:{name}" for name in ("zero", "one", "two", "by_place"))
THREE = "env.kwargs.agents=[p_0,p_1,p_2]"


@pytest.fixture(autouse=True)
def no_picture(request, monkeypatch):
    """Drawing takes longer than these games."""
    if "heat_map" not in request.node.name:
        monkeypatch.setattr("mappo.studies.tournament.heat_map.draw", lambda *_: b"")


@pytest.fixture
def held(capfd):
    def held(*words, episodes=4):
        capfd.readouterr()
        code = main(["tournament", "--episodes", str(episodes), "--json", *map(str, words)])
        out, err = capfd.readouterr()
        assert code == 0, err
        return json.loads(out)

    return held


@pytest.fixture
def refused(capfd):
    def refused(*words, code=2):
        assert main(["tournament", "--episodes", "4", *map(str, words)]) == code
        return capfd.readouterr().err

    return refused


def leaning(path, logits, agents=("p_0", "p_1"), mode="sampled"):
    """A policy file for `Numbers` with these logits, whatever it sees."""
    policy = lively_policy(Numbers(1, "cpu", agents=agents).spec.groups, head_gain=1e-9)
    policy.mode = mode
    for module in policy.modules.values():
        module.actor.head.bias.data = torch.tensor(logits, dtype=torch.float32)
    return str(policy.save(f"{path}.safetensors"))


def test_scripts_get_the_results_that_the_rules_give(held):
    found = held(ONE, ZERO, TWO, NUMBERS)
    assert (found["kind"], list(found["ratings"])) == ("rivals", [TWO, ONE, ZERO])
    assert found["scores"] == {
        TWO: {ONE: 1, ZERO: 1},
        ONE: {TWO: 0, ZERO: 1},
        ZERO: {TWO: 0, ONE: 0},
    }
    assert found["returns"][TWO] == {TWO: 0, ONE: 1, ZERO: 2}
    assert found["means"]["return"][TWO] == {"mean": 1.5, "interval": [1.5, 1.5]}
    assert found["ratings"][ONE] == pytest.approx(0, abs=1e-6)
    assert found["intervals"][TWO][0] < found["ratings"][TWO] < found["intervals"][TWO][1] < 2000


def test_rock_paper_and_scissors_are_rated_alike(held):
    found = held(ZERO, ONE, TWO, NUMBERS, "env.kwargs.rule=cycle")
    assert found["scores"][ZERO] == {ONE: 0, TWO: 1}
    assert list(found["ratings"].values()) == pytest.approx([0, 0, 0], abs=1e-6)


def test_both_seats_are_played_and_a_seat_that_always_wins_hides_nothing(held):
    found = held(BY_PLACE, ONE, ZERO, NUMBERS, "env.kwargs.edge=100")
    returns = {tuple(x["players"].values()): list(x["returns"].values()) for x in found["lineups"]}
    assert (returns[BY_PLACE, ONE], returns[ONE, BY_PLACE]) == ([101, -1], [101, -1])
    assert found["scores"][ONE] == {BY_PLACE: 0.5, ZERO: 1}


@pytest.mark.parametrize("rule", ["one in five", "goals"])
def test_a_draw_counts_half_a_win_whatever_the_margins(held, rule):
    found = held(ONE, ZERO, NUMBERS, f"env.kwargs.rule={rule}", episodes=500)
    assert found["scores"][ONE][ZERO] == pytest.approx(0.6)
    assert found["ratings"][ONE] - found["ratings"][ZERO] == pytest.approx(70.4, abs=0.2)


class SameDeals(Counting):
    """Every copy deals the same cards, whatever the seed."""

    def __init__(self):
        super().__init__(agents=("p_0", "p_1"), length=1)
        self.cards = np.random.default_rng(0)

    def reset(self, seed=None, options=None):
        self.deal = self.cards.normal()
        return super().reset()

    def step(self, actions):
        seen, _, *rest = super().step(actions)
        lead = self.deal * (1 + actions["p_0"]) + actions["p_0"] - actions["p_1"]
        return seen, {"p_0": lead, "p_1": -lead}, *rest


def test_copies_that_deal_alike_count_as_one(held):
    game = (ONE, ZERO, "env.id=tests.studies.tournament.test_tournament:SameDeals")
    found = held(*game, episodes=96)
    assert "96 count as 6" in found["notes"][0]
    low, high = found["intervals"][ONE]
    assert high - low > 150


def test_turns(held):
    last, centre = f"{HERE}:last_legal", f"{HERE}:centre_or_last"
    found = held(last, centre, "env.id=classic/tictactoe-v3", episodes=1)
    first = {tuple(x["players"].values()): x["returns"]["player_1"] for x in found["lineups"]}
    # The cells taken are 8 7 6 5 4 3 2, then 4 8 7 6 5 3 2 1 0, and then 8 4 7 6 5 3 2.
    assert (first[last, last], first[centre, last], first[last, centre]) == (1, 0, 1)
    assert found["returns"][last][centre] == 0.5
    assert found["intervals"] == {last: None, centre: None}


def test_teams_and_three_sides(held):
    found = held(TWO, ONE, NUMBERS, "env.kwargs.agents=[red_0,red_1,blue_0,green_0]")
    assert found["sides"] == {"red": ["red_0", "red_1"], "blue": ["blue_0"], "green": ["green_0"]}
    assert found["scores"][TWO][ONE] == 1
    # Each is the mean of 0 against itself, and of its return against the other.
    means = {label: 2 * column[TWO]["mean"] for label, column in found["means"].items()}
    assert means == {"return as red": 8 - 6, "return as blue": 8 - 5, "return as green": 8 - 5}


def test_rivals_with_one_name_need_their_sides_named(held, refused):
    assert "league.sides=" in refused(ZERO, TWO, NUMBERS, THREE)
    assert "league.sides=" in refused(ZERO, TWO, NUMBERS, THREE, "--as", "rivals")
    found = held("league.sides={a:", "[p_0,", "p_2],", "b:", "[p_1]}", ZERO, NUMBERS, THREE, TWO)
    assert found["sides"] == {"a": ["p_0", "p_2"], "b": ["p_1"]}
    assert found["means"]["return as b"][TWO]["mean"] == (0 + (6 - 2)) / 2


def test_the_order_of_the_entrants_changes_nothing(held):
    words = ["random", leaning("high", [0, 0, 1]), ONE, leaning("low", [1, 0, 0])]
    found = held(*words, NUMBERS, episodes=30)
    assert found == held(NUMBERS, *reversed(words), episodes=30)
    assert found["ratings"] != held(*words, NUMBERS, "--seed", "1", episodes=30)["ratings"]


@pytest.mark.parametrize(
    ("flags", "wanted", "sample"),
    [([], [1.25, 2], None), (["--sample"], [1.25, 1.25], True), (["--greedy"], [2, 2], False)],
)
def test_each_policy_plays_in_its_own_mode_and_random_always_samples(held, flags, wanted, sample):
    logits = [0, 0, 0.6931]  # 1/4, 1/4 and 1/2
    names = [leaning(mode, logits, mode=mode) for mode in ("sampled", "greedy")]
    found = held(*names, ZERO, "random", NUMBERS, *flags, episodes=500)
    assert [found["returns"][name][ZERO] for name in names] == pytest.approx(wanted, abs=0.1)
    assert found["returns"]["random"][ZERO] == pytest.approx(1, abs=0.1)
    assert [found["modes"][name] == "greedy" for name in names] == [x == 2 for x in wanted]
    assert found["sample"] is sample


@pytest.mark.parametrize(
    ("words", "table"),
    [
        (["env.kwargs.rule=sum"], [[2, 3], [3, 4]]),
        (["env.kwargs.rule=mostly shared"], [[1, 1.5], [1.5, 2]]),
        (["env.kwargs.rule=sum", THREE], [[3, 5], [4, 6]]),  # the row plays one agent of three
        (["env.kwargs.rule=sum", "env.kwargs.agents=[a,b,c]"], [[3, 5], [4, 6]]),
        (["env.kwargs.rule=own", THREE], [[1, 5 / 3], [4 / 3, 2]]),
        (["env.kwargs.rule=own", "--as", "partners"], [[1, 1.5], [1.5, 2]]),
        (["env.kwargs.rule=own", "env.reward=team"], [[1, 1.5], [1.5, 2]]),
    ],
)
def test_partners_get_a_table_of_their_returns(held, words, table):
    found = held(ONE, TWO, NUMBERS, *words, episodes=25)
    assert (found["kind"], found["scores"], list(found["ratings"])) == (
        "partners",
        None,
        [TWO, ONE],
    )
    for row, wanted in zip((ONE, TWO), table, strict=True):
        assert [found["returns"][row][column] for column in (ONE, TWO)] == pytest.approx(wanted)
    assert found["means"]["with itself"][TWO]["mean"] == table[1][1]


def test_a_partly_shared_reward_makes_no_partners_of_named_sides_or_on_few_episodes(held):
    words = (ONE, TWO, NUMBERS, "env.kwargs.rule=mostly shared")  # a correlation of 0.6
    assert held(*words, episodes=4)["kind"] == "rivals"
    assert held(*words, "league.sides={a: [p_0], b: [p_1]}", episodes=100)["kind"] == "rivals"


def test_runs_with_other_groups_models_and_memory_play_as_they_do_alone(held):
    task = ("env.id=mappo/spread", "model.head_gain=3")
    train(*task, "model.memory=lstm", "model.previous_action=true", run_dir="lr=1/memory")
    train(*task, "groups=separate", f"model.encoder={MODELS}:Encoder", run_dir="separate")
    words = ["lr=1/memory/", "./separate/checkpoints/step-000000000016.safetensors"]
    found = held(*words, "--greedy")
    assert set(found["ratings"]) == set(words)
    for word in words:
        alone = [score.mean for score in evaluate(word, episodes=4, sample=False).scores.values()]
        assert found["returns"][word][word] == pytest.approx(sum(alone) / len(alone))


def test_each_episode_has_its_own_row_whenever_it_ends():
    policy = lively_policy(Staggered.spec.groups)
    match = Match(evaluate(policy, "env.kwargs.lengths=[1,7]", episodes=1, env=Staggered).lineup)
    found = match.play(match.players(policy), 599, 0, by_slot=True).totals
    assert found["a"][[0, 2], :, 0].tolist() == [([1, 7] * 300)[:599], [1] * 599]


def test_an_entrant_that_trained_one_side_plays_only_that(held, refused):
    game = (NUMBERS, "env.kwargs.agents=[cat_0,mouse_0]")
    good, bad = leaning("good", [0, 0, 99], ["cat_0"]), leaning("bad", [99, 0, 0], ["cat_0"])
    mouse = leaning("mouse", [0, 99, 0], ["mouse_0"])
    assert "such as random" in refused(good, bad, *game)

    found = held(good, bad, ONE, *game)
    assert list(found["ratings"]) == [good, ONE, bad]
    assert found["scores"][good] == {bad: 1, ONE: 0.75}  # as the cat it wins, and ONE draws
    assert found["returns"][good] == {ONE: 1}
    assert {x["players"]["mouse"] for x in found["lineups"]} == {ONE}
    assert f"{good} does not play mouse. It was trained only for 'cat_0'." in found["notes"]

    found = held(good, bad, mouse, *game)
    assert (found["scores"][good], found["intervals"][mouse]) == ({bad: 1}, None)
    assert "ratings hold only among" in found["notes"][-1]


@pytest.mark.parametrize("kind", ["rivals", "partners"])
def test_entrants_that_only_complete_each_other_still_get_their_returns(held, kind):
    pair, third = leaning("pair", [0, 0, 99], ["a", "b"]), leaning("third", [99, 0, 0], ["c"])
    found = held(pair, third, NUMBERS, "env.kwargs.agents=[a,b,c]", "--as", kind)
    assert [x["returns"] for x in found["lineups"]] == [{"a": 2, "b": 2, "c": -4}]
    assert found["ratings"] == {pair: 0, third: 0}


def test_a_run_plays_the_seat_of_a_fixed_agent_of_its_own_kind(held):
    train(NUMBERS, f"fixed.p_1={ZERO}")
    found = held("run", "random")
    assert len(found["lineups"]) == 4
    assert found["notes"] == ["run also plays p_1, which it was not trained for."]


def test_runs_must_agree_on_the_game(held, refused):
    train(NUMBERS, run_dir="a")
    train(NUMBERS, "env.kwargs.edge=5", "league.sides={x: [p_0], y: [p_1]}", run_dir="b")
    assert "env.kwargs.edge is not set in a and 5 in b" in refused("b", "a")
    found = held("a", "b", ZERO, "--env.kwargs.edge", "7")
    assert {"players": {"x": ZERO, "y": ZERO}, "returns": {"x": 7, "y": 0}} in found["lineups"]


def test_runs_may_differ_in_what_changes_no_game(held, refused):
    train(NUMBERS, "env.time_limit=terminal", "env.timeout_seconds=5", run_dir="a")
    train(NUMBERS, "league.sides={x: [p_0], y: [p_1]}", "model.memory=gru", run_dir="b")
    train(NUMBERS, "league.sides={y: [p_0], x: [p_1]}", run_dir="c")
    assert held("a", "b")["sides"] == {"x": ["p_0"], "y": ["p_1"]}
    assert "league.sides is" in refused("a", "b", "c")


@pytest.mark.parametrize("mine", ["a", "z"])
def test_a_stranger_beside_ones_own_run_chooses_no_attribute(refused, monkeypatch, mine):
    train("env.id=CartPole-v1", run_dir=mine)
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(Path("another user").resolve()))
        train("env.id=CartPole-v1", run_dir="theirs")
    file = Path("theirs/config.yaml")
    file.write_text(file.read_text().replace("mask_key: null", "mask_key: close"))
    assert "env.mask_key is" in refused(mine, "theirs")
    assert "--trust" in refused("theirs", "random")


def test_a_strangers_code_needs_trust(held, refused, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(Path("another user").resolve()))
        train(NUMBERS, run_dir="plain")
        train(NUMBERS, f"model.encoder={MODELS}:Encoder", run_dir="coded")
    assert "--trust" in refused("plain", "random")
    assert "coded: This policy has its own encoder" in refused("coded", "random", NUMBERS)
    assert held("plain", "random", NUMBERS)["ratings"]
    assert held("plain", "coded", "--trust")["ratings"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "two entrants or more"),
        (["random", NUMBERS], "two entrants or more"),
        (["random", "random", NUMBERS], "given twice"),
        (["random", "nowhere", NUMBERS], "nowhere: there is no such run"),
        (["random", ".", NUMBERS], "holds no policy"),
        (["random", f"{HERE}:three", NUMBERS], "has no 'three'"),
        (["random", f"{HERE}:RULES", NUMBERS], "must be a function"),
        (["random", f"{MODELS}:out_of_range", NUMBERS], "out_of_range as p_1: The script"),
        (["random", ZERO], "Add env.id="),
        (["random", ZERO, NUMBERS, "fixed.p_0=random"], "cannot be set in a tournament"),
        (["random", ZERO, NUMBERS, "env.kwargs.agents=[p_0]"], "has one agent"),
        (["random", ZERO, NUMBERS, "league.sides={a: [p_0], b: [q]}"], "matches no agent"),
        (["random", ZERO, NUMBERS, "--episodes", "0"], "episodes from 1 to"),
        (["random", ZERO, NUMBERS, "--episodes", "1e12"], "1,000,000, which is the limit"),
        (["random", ZERO, NUMBERS, "--episode", "3"], "no option --episode"),
        (["random", ZERO, NUMBERS, "--out", "map.jpg"], ".png or an .svg"),
        (["random", ZERO, NUMBERS, "--greedy", "--sample"], "not allowed with"),
        (["random", ZERO, NUMBERS, "--pool"], "league.past"),
        (["random", "file.safetensors", "env.id=mappo/tag"], "can play no side of mappo/tag"),
    ],
)
def test_wrong_words_are_explained(refused, words, message):
    leaning("file", [0, 0, 0])
    assert message in refused(*words)


def test_a_return_that_is_no_number_is_an_error(refused):
    assert "NaN" in refused("random", ZERO, NUMBERS, "env.kwargs.rule=broken", code=1)


def test_the_tables_are_printed_and_drawn_as_a_heat_map(capfd):
    assert main(["tournament", ZERO, TWO, NUMBERS, "--episodes", "2"]) == 0
    rows = [line.split() for line in capfd.readouterr().out.splitlines()]
    assert ["1", TWO, "-", "1.00"] in rows  # the scores
    assert ["2", ZERO, "-2.00", "0.00"] in rows  # the returns
    with Image.open("runs/tournament.png") as picture:
        colours = {colour for count, colour in picture.getcolors(1 << 24) if count > 10_000}
    assert {(5, 48, 97, 255), (103, 0, 31, 255)} <= colours  # a sure win, and a sure loss


def test_the_pool_of_a_league_enters_as_it_was_at_each_step(held):
    steps = ("steps=48", "checkpoint.every_seconds=0", "ppo.lr=0.3", "ppo.lr_kl=null")
    train(
        NUMBERS,
        "rollout.envs=4",
        "rollout.length=4",
        *steps,
        "league.past=0.5",
        "league.every_steps=16",
    )
    earlier = "run/checkpoints/step-000000000016.safetensors"
    Policy.load(earlier).save("then.safetensors")
    found = held("run", "then.safetensors", "--pool", episodes=200)
    assert set(found["ratings"]) == {"run", "run@0", "run@16", "run@32", "then.safetensors"}
    returns = found["returns"]
    assert returns["run@16"] == returns["then.safetensors"]
    assert returns["run@0"] != returns["run@16"] != returns["run@32"]
    assert set(held(earlier, "--pool")["ratings"]) == {earlier, f"{earlier}@0"}
