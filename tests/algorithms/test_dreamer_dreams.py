"""The callback that shows the model's predictions."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from voltrl.algorithms.dreamer import DreamerV3
from voltrl.algorithms.dreamer.callbacks import strip, video_frames
from voltrl.algorithms.dreamer.prediction import Prediction, predict, record_clips
from voltrl.algorithms.dreamer.world_model import State
from voltrl.core.policy import RandomPolicy
from voltrl.envs import make_envs
from voltrl.evaluation.filming import read_mp4

from support import metrics, train


def test_clips_pair_each_observation_with_the_action_that_led_to_it():
    envs = make_envs("toy_envs:Point-v0")
    observations, actions = record_clips(RandomPolicy(envs.spec), envs, 0, length=4, clips=2)
    position, action = (x[..., 0].T.flatten() for x in (observations, actions))
    assert observations.shape == (4, 2, 2)
    assert action[0] == 0
    torch.testing.assert_close(position.diff(), action[1:] / 4)


def test_a_perfect_model_s_three_versions_agree_frame_for_frame():
    """Its state is the point's position. It is given no observation after the context."""
    envs = make_envs("toy_envs:Point-v0")
    observations, actions = record_clips(RandomPolicy(envs.spec), envs, 0, length=8, clips=1)
    rssm = SimpleNamespace(
        initial=lambda count: None,
        observe=lambda state, actions, embeddings, is_first: (State(embeddings, embeddings[..., :0]), None),
        predict=lambda state, action: State(state.h + action / 4, state.z),
    )

    class Inputs:
        __call__ = staticmethod(lambda observation: {"vector": observation[..., :1]})
        shown = staticmethod(lambda arrays: arrays)

    decoder = SimpleNamespace(means=lambda features: {"vector": features})
    model = SimpleNamespace(rssm=rssm, inputs=Inputs(), encoder=lambda arrays: arrays["vector"], decoder=decoder)
    prediction = predict(model, observations, actions, context=3)["vector"]
    torch.testing.assert_close(prediction.open_loop, observations[..., :1])
    errors, position = prediction.errors(), observations[:, 0, 0]
    assert errors["open_loop_error"] < 1e-12
    assert errors["repeat_error"] == pytest.approx((position[3:] - position[2]).square().mean())
    assert errors["repeat_error_last"] == pytest.approx((position[7] - position[2]).square())


def test_the_open_loop_prediction_sees_no_observation_after_its_context():
    envs = make_envs("toy_envs:Point-v0")
    model = DreamerV3(envs.spec, size="1m", state_size=8, width=8).model
    observations, actions = record_clips(RandomPolicy(envs.spec), envs, 0, length=6, clips=1)

    def open_loop(changed_row):
        torch.manual_seed(0)
        changed = observations.clone()
        changed[changed_row] -= 50
        return predict(model, changed, actions, context=3)["vector"].open_loop

    assert torch.equal(open_loop(3), open_loop(5))
    assert not torch.equal(open_loop(2)[3:], open_loop(5)[3:])


def test_the_filter_carries_its_state_from_clip_to_clip():
    envs = make_envs("toy_envs:Point-v0")
    model, versions = DreamerV3(envs.spec, size="1m", state_size=8, width=8).model, []
    for length, clips in ((8, 1), (4, 2)):
        torch.manual_seed(0)
        recorded = record_clips(RandomPolicy(envs.spec), envs, 0, length, clips)
        versions.append(predict(model, *recorded, context=2)["vector"].reconstruction.transpose(0, 1).flatten(0, 1))
    torch.testing.assert_close(*versions)


def test_pictures_line_the_versions_up_and_round_and_clip_their_pixels():
    levels = torch.arange(256.0).view(128, 2, 1, 1, 1).expand(-1, -1, 3, 16, 16) / 255
    prediction = Prediction(levels, levels + 2, levels - 2, context=5)
    frames, picture = np.stack(video_frames(prediction)), np.asarray(strip(prediction))
    third = frames.shape[2] // 3
    assert frames[:, 64, third // 2, 0].tolist() == [*range(0, 256, 2), *range(1, 256, 2)]
    assert (frames[:, 64, third + third // 2] == 255).all()
    assert (frames[:, 64, 2 * third + third // 2] == 0).all()
    assert (frames[:128, -1, -1, 1] < 255).tolist() == [False] * 5 + [True] * 123  # the red bar
    assert picture[32, 80 + 32 :: 66, 0].tolist() == list(range(0, 256, 2))


@pytest.mark.usefixtures("figures")
def test_a_run_writes_the_pictures_and_logs_the_errors():
    dreams = ("callbacks.dreams.context=3", "callbacks.dreams.horizon=4", "logger=tensorboard")
    folder = train("run", "experiment=dreamer_v1", "env.id=toy_envs:Lamp-v0", "trainer.max_steps=2", *dreams)
    frames, _ = read_mp4(folder / "media" / "dream-00000002.mp4")
    assert np.abs(frames[:, 64, 64, 0] - 10 * np.arange(21)).max() <= 3  # three clips of seven, without a gap
    assert Image.open(folder / "media" / "dream-00000002.png").width == 80 + 7 * 66
    assert Image.open(folder / "media" / "dream-00000002-vector.png").width > 0
    row = metrics(folder)[-1]
    assert int(row["dream/horizon"]) == 4
    assert float(row["dream/image_repeat_error_last"]) == pytest.approx((40 / 255) ** 2)
    brightness = 10 * np.arange(21).reshape(3, 7)[:, 3:] / 255
    assert float(row["dream/image_constant_error"]) == pytest.approx(brightness.var())
    assert float(row["dream/image_open_loop_error"]) > 0
    events = b"".join(path.read_bytes() for path in (folder / "tensorboard").iterdir())
    assert b"dream/video" in events
    assert b"PNG" in events


def test_an_episode_of_one_step_gives_one_short_clip():
    folder = train("run", "experiment=dreamer", "env.id=toy_envs:Bandit-v0", "trainer.max_steps=1")
    assert int(metrics(folder)[-1]["dream/horizon"]) == 1
