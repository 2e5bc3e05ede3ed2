"""The `Dreams` callback draws what the world model predicts. A red bar or line marks where it sees only actions."""

from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from voltrl.algorithms.dreamer.base import Dreamer
from voltrl.algorithms.dreamer.prediction import Prediction, dataset_clips, predict, record_clips
from voltrl.callbacks import data_of, log_image, log_metrics, log_video, replacing, stoppable
from voltrl.core import Tree, check_arguments, distributed, episode_seed, seed_generators
from voltrl.data import OfflineDataModule
from voltrl.envs import BatchedEnv, action_repeat, make_envs
from voltrl.errors import require
from voltrl.evaluation import write_mp4
from voltrl.limits import PositiveInt

_MAX_RATE = 10  # frames a second: a clip is short, and there are three things to compare in it
_TITLES = ("truth", "reconstruction", "open loop")
_RED = (220, 40, 40)
_MARGIN, _GAP, _BAR = 80, 2, 4
_MOST_CURVES = 8


class Dreams(pl.Callback):
    """Plays the first evaluation episode after each epoch, and shows it beside the model's predictions of it.

    An offline run shows an episode of its dataset instead, which is a held-out one if there are any.

    Images go to `media/dream-UPDATE.png` and `.mp4`, and vectors are plotted in `media/dream-UPDATE-vector.png`.
    The errors are logged under `dream/`.

    Args:
        context: How many observations of a clip the model sees. It has also seen all of the earlier clips.
        horizon: How many further observations it predicts from the actions alone.
        clips: How many consecutive clips are cut from the episode. A short episode gives fewer, or one shorter clip.
    """

    only_observes = True

    def __init__(self, context: PositiveInt = 10, horizon: PositiveInt = 15, clips: PositiveInt = 6) -> None:
        check_arguments(self)
        self.context, self.horizon, self.clips = context, horizon, clips
        self._envs: BatchedEnv | None = None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        require(
            isinstance(pl_module, Dreamer),
            f"callbacks.dreams is for Dreamer, not {type(pl_module).__name__}. Set callbacks.dreams=null.",
        )
        data = data_of(trainer)
        if trainer.is_global_zero and data.env is not None and not isinstance(data, OfflineDataModule):
            self._envs = make_envs(data.env)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        data, clips = data_of(trainer), None
        seed, length = data.seed, self.context + self.horizon
        with stoppable(trainer) as check:
            seed_generators(seed, "dreams")
            if isinstance(data, OfflineDataModule):
                episodes = (data.held_out or data).episodes
                clips = dataset_clips(episodes, data.spec, length, self.clips, pl_module.device)
            elif self._envs is not None:
                first_episode = episode_seed(seed, "evaluation", 0)
                clips = record_clips(pl_module.policy(), self._envs, first_episode, length, self.clips, check)
        distributed.on_first_rank(lambda: None if clips is None else self._report(trainer, pl_module, *clips))

    def _report(self, trainer: pl.Trainer, module: Any, observations: Tree, actions: Tensor) -> None:
        if len(actions) < 2:  # there is nothing to predict
            return
        length = self.context + self.horizon
        context = max(1, len(actions) * self.context // length)
        predictions = predict(module.model, observations, actions, context)
        log_metrics(trainer, {"dream/horizon": len(actions) - context})
        stem = Path(trainer.default_root_dir) / "media" / f"dream-{trainer.global_step:08}"
        for kind, prediction in predictions.items():
            log_metrics(trainer, {f"dream/{kind}_{name}": error for name, error in prediction.errors().items()})
            path = stem.with_name(stem.name + (".png" if kind == "image" else "-vector.png"))
            with replacing(path) as partial:
                (strip if kind == "image" else curves)(prediction).save(partial, "PNG")
            for logger in trainer.loggers:
                log_image(logger, f"dream/{kind}", path, trainer.global_step)
        if "image" in predictions:
            frames = video_frames(predictions["image"])
            rate: float = _MAX_RATE
            if self._envs is not None:
                rate = min(rate, self._envs.frames_per_second(0) / action_repeat(self._envs.config))
            write_mp4(stem.with_suffix(".mp4"), frames, (frames[0].shape[1], frames[0].shape[0]), rate)
            for logger in trainer.loggers:
                log_video(logger, "dream/video", stem.with_suffix(".mp4"), trainer.global_step)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if self._envs is not None:
            self._envs.close()
            self._envs = None


def strip(prediction: Prediction) -> Image.Image:
    """Draw three rows of frames for each clip. Time runs to the right."""
    frames = _frames(prediction, least_side=64)
    _, steps, clips, height, width, _ = frames.shape
    across, down = width + _GAP, height + _GAP
    block = 3 * down + 3 * _BAR
    picture = Image.new("RGB", (_MARGIN + steps * across, clips * block), "white")
    pen = ImageDraw.Draw(picture)
    for clip in range(clips):
        for row, title in enumerate(_TITLES):
            top = clip * block + row * down
            pen.text((2, top + height // 2 - 5), title, "black")
            for step in range(steps):
                picture.paste(Image.fromarray(frames[row, step, clip]), (_MARGIN + step * across, top))
        bottom = clip * block + 3 * down
        pen.rectangle((_MARGIN + prediction.context * across, bottom, picture.width, bottom + _BAR), _RED)
    return picture


def video_frames(prediction: Prediction) -> list[np.ndarray]:
    """Return frames that show the clips in turn, with the three versions side by side."""
    frames = _frames(prediction, least_side=128)
    _, steps, clips, height, width, _ = frames.shape
    across, top, video = width + 2 * _GAP + width % 2, 16 + height % 2, []  # an MP4's sides are even
    for clip, step in np.ndindex(clips, steps):
        picture = Image.new("RGB", (3 * across, top + height + 2 * _BAR), "white")
        pen = ImageDraw.Draw(picture)
        for column, title in enumerate(_TITLES):
            pen.text((column * across + _GAP, 2), title, "black")
            picture.paste(Image.fromarray(frames[column, step, clip]), (column * across + _GAP, top))
        if step >= prediction.context:
            pen.rectangle((2 * across, top + height + _GAP, *picture.size), _RED)
        video.append(np.asarray(picture))
    return video


def curves(prediction: Prediction) -> Image.Image:
    """Plot the first values of the vector over time, with the clips one after another."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    steps, clips, size = prediction.truth.shape
    count, time = min(size, _MOST_CURVES), np.arange(clips * steps).reshape(clips, steps).T
    figure = Figure((11, 0.8 + 1.1 * count), dpi=80)
    figure.subplots_adjust(0.07, 0.45 / figure.get_figheight(), 0.99, 1 - 0.35 / figure.get_figheight())
    for index, axes in enumerate(figure.subplots(count, squeeze=False, sharex=True)[:, 0]):
        truth = axes.plot(time, prediction.truth[..., index], color="black")
        reconstruction = axes.plot(time, prediction.reconstruction[..., index], color="tab:blue", linestyle=":")
        after = slice(prediction.context - 1, None)
        open_loop = axes.plot(time[after], prediction.open_loop[after, :, index], color="tab:red")
        axes.set_ylabel(f"value {index}")
    axes.set_xlabel("step", labelpad=0)
    figure.legend([truth[0], reconstruction[0], open_loop[0]], _TITLES, loc="upper center", ncols=3, frameon=False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba()))


def _frames(prediction: Prediction, least_side: int) -> np.ndarray:
    """Return uint8 frames `[3, T, clips, H, W, 3]`, enlarged by a whole factor."""
    images = torch.stack(
        [_as_rgb(version) for version in (prediction.truth, prediction.reconstruction, prediction.open_loop)]
    )
    frames = (images.clamp(0, 1) * 255).round().to(torch.uint8).movedim(-3, -1).numpy()
    factor = max(1, least_side // min(frames.shape[-3:-1]))
    return frames.repeat(factor, -3).repeat(factor, -2)


def _as_rgb(images: Tensor) -> Tensor:
    """Return RGB images. If the channels hold stacked frames or several cameras, use the last one."""
    return images[:, :, -3:] if images.shape[2] % 3 == 0 else images[:, :, -1:].expand(-1, -1, 3, -1, -1)
