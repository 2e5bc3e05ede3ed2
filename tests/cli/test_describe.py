import numpy as np
import pytest

from voltrl.cli.main import run
from voltrl.errors import UserError

from support import described, write_hdf5

ROWS = np.arange(8)


@pytest.fixture
def path():
    return write_hdf5("data.hdf5", terminals=ROWS == 2, timeouts=ROWS == 5, actions=ROWS[:, None] / 2)


def test_json_has_the_counts_shapes_ranges_and_returns(path, capsys):
    facts = described(capsys, path)
    expected = {
        "format": "d4rl",
        "episodes": 3,
        "steps": 8,
        "terminated": 1,
        "observation_shape": [3],
        "action_shape": [1],
    }
    assert facts.items() >= {**expected, "env": None, "open": []}.items()
    assert (facts["action_bounds"], len(facts["assumed"])) == ([[0], [3.5]], 1)
    assert facts["return_mean"] == pytest.approx(28 / 3)
    assert [facts["returns"][key] for key in ("min", "median", "max")] == [3, 12, 13]
    assert facts["return_histogram"]["counts"] == [1, 0, 2]
    assert facts["arrays"]["actions"][""]["max"] == 3.5
    assert described(capsys, f"[{path},{path}]", "data.num_episodes=2", "data.select=best")["return_mean"] == 13


def test_an_environment_is_checked_against_only_if_it_is_named(path, capsys):
    run(["describe", f"dataset={path}", "env.id=Pendulum-v1"])
    text = capsys.readouterr().out
    for words in ("1 terminated, 2 cut short", "[3] float32, from 0 to 7", "median 12", "37.50% of the action values"):
        assert words in text
    assert described(capsys, path.rename("hopper_medium-v2.hdf5"))["env"] == "Hopper-v4"
    with pytest.raises(UserError, match="does not fit Hopper-v4"):
        run(["describe", "dataset=hopper_medium-v2.hdf5", "env.id=Hopper-v4"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "dataset=NAME_OR_PATH"),
        (["dataset=hopper-medum-v2"], "Did you mean hopper-medium-v2"),
        (["dataset=[]"], "empty"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        run(["describe", *arguments])


def test_equal_returns_too_large_for_a_margin_of_a_half(capsys):
    facts = described(capsys, write_hdf5("large.hdf5", rewards=np.full(8, 1e16)))
    assert facts["return_histogram"]["counts"] == [1]
