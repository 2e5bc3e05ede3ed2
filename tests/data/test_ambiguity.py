"""What a file leaves open is settled by the environment, with a note, or refused with the setting that settles it."""

import numpy as np
import pytest
from tensordict import TensorDict

from voltrl.core import EnvConfig
from voltrl.errors import UserError

from layouts import flat, make_episodes, npz, only
from support import described, read, train

PENDULUM = EnvConfig("Pendulum-v1", max_episode_steps=5)
STEPS = ("observations", "actions", "rewards")


def arrays(lengths, *keys, terminated=None, **renamed):
    return only(flat(make_episodes(lengths, terminated, action_size=1)), *STEPS, *keys, **renamed)


def ends(episodes):
    return list(zip(episodes.lengths.tolist(), episodes.terminated.tolist(), strict=True))


@pytest.mark.parametrize(
    "flags", [{}, {"dones": np.zeros(12)}, {"terminated": np.zeros(12), "truncated": np.zeros(12)}]
)
def test_no_boundaries(flags, capsys):
    path = npz("data.npz", arrays([5, 5, 2]) | flags)
    with pytest.raises(UserError, match=r"No row ends an episode.*data\.episode_length"):
        read(path)
    for episodes in (read(path, PENDULUM), read(path, episode_length=5)):
        assert ends(episodes) == [(5, False), (5, False), (2, False)]
        assert "time limit of 5" in episodes.notes[0]
        assert not episodes.known_finals.any()
    assert "No row ends" in described(capsys, path)["open"][0]


def test_next_observations_show_the_boundaries_and_give_the_final_ones_at_a_cut():
    steps = arrays([3, 7], "next_observations")
    assert ends(read(steps)) == [(3, False), (7, False)]
    cut = read(steps, PENDULUM)
    assert ends(cut) == [(3, False), (5, False), (2, False)]
    assert np.array_equal(cut.final_observations, steps["next_observations"][[2, 7, 9]])


def test_time_limits_flagged_as_terminals(capsys):
    path = npz("data.npz", arrays([5, 3, 5], "dones"))
    with pytest.raises(UserError, match=r"after 5 steps.*data\.episode_length.*data\.terminals"):
        read(path)
    for episodes in (read(path, PENDULUM), read(path, episode_length=5)):
        assert ends(episodes) == [(5, False), (3, True), (5, False)]
        assert "2 episodes are flagged terminal at the time limit" in episodes.notes[0]
    assert read(path, PENDULUM, terminals="terminate").terminated.all()
    assert not read(path, terminals="truncate").terminated.any()
    assert len(described(capsys, path)["open"]) == 1
    assert described(capsys, path, "data.episode_length=5")["terminated"] == 1


def test_a_termination_at_the_limit_stands_in_a_file_that_tells_the_two_apart():
    steps = arrays([5, 5], "terminals", "timeouts", terminated=[True, False])
    assert ends(read(steps, PENDULUM)) == [(5, True), (5, False)]


def test_each_dataset_of_a_list_is_settled_by_itself():
    joined = read([arrays([5, 2], "terminals", "timeouts"), arrays([5, 2], "dones")], PENDULUM)
    assert ends(joined) == [(5, False), (2, False), (5, False), (2, True)]
    assert joined.notes[0].startswith("In arrays 1")


def test_without_terminal_flags_an_early_end_is_a_termination():
    steps = arrays([5, 3, 5, 2], episode_starts="dones")
    steps["episode_starts"] = np.roll(steps["episode_starts"], 1)
    with pytest.raises(UserError, match=r"some episodes end early.*data\.terminals"):
        read(steps)
    assert ends(read(steps, PENDULUM)) == [(5, False), (3, True), (5, False), (2, False)]
    steps["episode_ids"] = np.cumsum(steps.pop("episode_starts"))
    assert ends(read(steps, terminals="truncate")) == [(5, False), (3, False), (5, False), (2, False)]


def test_two_candidate_keys():
    steps = arrays([4], "timeouts", "next_observations")
    same_shape = npz("same.npz", {**steps, "obs": -steps["observations"]})
    for env in (None, PENDULUM):
        with pytest.raises(UserError, match=r"observations and obs could each.*\n.*\+data\.columns\.observations"):
            read(same_shape, env)
    chosen = read(same_shape, columns={"observations": "obs"})
    assert np.array_equal(chosen.observations, -steps["observations"])
    assert chosen.final_observations is None  # next_observations belongs to the other key
    other_shape = {**steps, "observations": np.zeros((4, 9)), "state": steps["observations"]}
    with pytest.raises(UserError, match="observations and state could each"):
        read(other_shape, PENDULUM)


def test_flags_that_contradict_each_other_are_refused():
    steps = arrays([4], "dones") | {"terminals": np.arange(4) == 1}
    with pytest.raises(UserError, match=r"terminals is set in row 1, and dones is not.*\n.*columns\.dones=null"):
        read(steps)
    assert ends(read(steps, columns={"dones": None})) == [(2, True), (2, False)]


def test_unknown_names_and_missing_rewards_are_settled_by_columns():
    steps = arrays([4], "timeouts")
    path = npz("data.npz", only(steps, "timeouts", x="observations", u="actions"))
    with pytest.raises(UserError, match=r"lacks observations: it has timeouts, x, u"):
        read(path)
    named = ["+data.columns.observations=x", "+data.columns.actions=u"]
    command = ["experiment=qtransformer_bc", f"data.dataset={path}", "env.id=null", "trainer.max_steps=1", *named]
    with pytest.raises(UserError, match=r"\+data\.columns\.rewards=null"):
        train("run", *command)
    assert (train("run", *command, "+data.columns.rewards=null") / "result.json").exists()
    with pytest.raises(UserError, match="Did you mean observations"):
        read(path, columns={"observation": "x"})


def test_actions_that_may_be_normalised_get_a_note_and_a_setting():
    steps = arrays([3], "timeouts") | {"actions": np.float32([-1, 0.5, 1])}
    assert "data.action_units=normalized" in read(steps, PENDULUM).notes[0]
    assert read(steps, PENDULUM, action_units="env").notes == ()
    assert read(steps, PENDULUM, action_units="normalized").actions[:, 0].tolist() == [-2, 1, 2]


def test_trailing_unit_axes_are_fitted_to_the_environment():
    steps = arrays([3], "timeouts")
    episodes = read({key: array[..., None] for key, array in steps.items()}, PENDULUM)
    assert (episodes.observations.shape, episodes.actions.shape) == ((3, 3), (3, 1))


def test_flags_under_other_names_are_not_passed_over():
    steps = arrays([4, 2], is_last="dones")
    with pytest.raises(UserError, match=r"is_last may say how episodes end.*\n.*\+data\.columns"):
        read(steps)
    assert read(steps, columns={"dones": "is_last"}).lengths.tolist() == [4, 2]
    steps["not_done"] = 1.0 - steps.pop("is_last")
    assert read(steps).lengths.tolist() == [4, 2]


def test_arrays_that_only_share_a_role_s_name_are_left_alone():
    others = {
        "episode_id": np.array(["a"] * 6),
        "task_id": np.array([0, 1]),
        "episode_starts": np.array([0, 4]),
        "timeout": 4,
    }
    assert read(arrays([4, 2], "dones") | others).lengths.tolist() == [4, 2]


def test_a_reset_in_place_of_the_final_observation_is_not_bootstrapped_from():
    steps = arrays([4, 3, 2], "timeouts", "next_observations")
    assert read(steps).known_finals.all()
    steps["next_observations"] = np.roll(steps["observations"], -1, 0)
    assert not read(steps).known_finals.any()
    assert "resets by itself" in read(steps).notes[0]


@pytest.mark.parametrize(
    ("steps", "env", "words"),
    [
        ({k: (a.T * (np.arange(5) < 3)).T for k, a in arrays([3, 2], "timeouts").items()}, PENDULUM, "all zeros"),
        (arrays([4, 4], "dones"), PENDULUM, "may be a time limit"),
        (arrays([3, 1, 1, 1, 1], "dones"), PENDULUM, "data.terminals=continue"),
        (arrays([3], "timeouts") | {"actions": np.float32([2040, 2050, 2060])}, PENDULUM, "another unit"),
        (
            arrays([3], "timeouts") | {"observations": np.ones((3, 4)), "actions": np.float32([-1, 0.5, 1])},
            EnvConfig(
                "InvertedPendulum-v4",
                wrappers=[
                    {"entry_point": "gymnasium.wrappers:RescaleAction", "kwargs": {"min_action": 0, "max_action": 1}}
                ],
            ),
            "data.action_units=normalized",
        ),
    ],
)
def test_what_would_be_misread_is_refused_unless_the_user_insists(steps, env, words):
    with pytest.raises(UserError, match=words):
        read(steps, env)
    assert words in " ".join(read(steps, env, strict=False).notes)


def test_only_tdmpc2_s_own_episode_arrays_are_shifted():
    steps = {"obs": np.ones((2, 4, 3)), "action": np.ones((2, 4, 1)), "reward": np.ones((2, 4))}
    with pytest.raises(UserError, match="not one value a step"):
        read(steps)
    assert read(TensorDict(steps, [2, 4])).lengths.tolist() == [4, 4]
    steps["reward"][:, 0] = np.nan
    assert read(steps).lengths.tolist() == [3, 3]
