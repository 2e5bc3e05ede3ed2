"""The `Dreams` callback shows what the world model predicts."""

from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from torch import Tensor

from voltrl.algorithms.dreamer.base import Dreamer
from voltrl.algorithms.dreamer.pictures import curves, strip, video_frames
from voltrl.algorithms.dreamer.prediction import predict, record_clips
from voltrl.callbacks.checkpoints import stoppable
from voltrl.callbacks.video import log_image, log_video
from voltrl.core.seeding import episode_seed, seed_generators
from voltrl.envs import BatchedEnv, make_envs
from voltrl.envs.suites.defaults import action_repeat
from voltrl.errors import require
from voltrl.evaluation.filming import write_mp4
from voltrl.limits import PositiveInt
from voltrl.system import distributed
from voltrl.system.arguments import check_arguments
from voltrl.system.files import replacing
from voltrl.system.tree import Tree
from voltrl.training.loop import data_of, log_metrics

_MAX_RATE = 10  # frames a second: a clip is short, and there are three things to compare in it


class Dreams(pl.Callback):
    """Plays the first evaluation episode after each epoch, and shows it beside the model's predictions of it.

    Images go to `media/dream-UPDATE.png` and `.mp4`, and vectors are plotted in `media/dream-UPDATE-vector.png`.
    The errors are logged under `dream/`.

    Args:
        context: How many observations of a clip the model sees. It has also seen all of the earlier clips.
        horizon: How many further observations it predicts from the actions alone.
        clips: How many consecutive clips are cut from the episode. A short episode gives fewer, or one shorter clip.
    """

    def __init__(self, context: PositiveInt = 10, horizon: PositiveInt = 15, clips: PositiveInt = 6) -> None:
        check_arguments(self)
        self.context, self.horizon, self.clips = context, horizon, clips
        self._envs: BatchedEnv | None = None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        require(
            isinstance(pl_module, Dreamer),
            f"callbacks.dreams is for Dreamer, not {type(pl_module).__name__}. Set callbacks.dreams=null.",
        )
        env = data_of(trainer).env
        if trainer.is_global_zero and env is not None:
            self._envs = make_envs(env)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        seed, length = data_of(trainer).seed, self.context + self.horizon
        with stoppable(trainer) as check:
            if self._envs is not None:
                seed_generators(seed, "dreams")
                first_episode = episode_seed(seed, "evaluation", 0)
                clips = record_clips(pl_module.policy(), self._envs, first_episode, length, self.clips, check)
        distributed.on_first_rank(lambda: None if self._envs is None else self._report(trainer, pl_module, *clips))

    def _report(self, trainer: pl.Trainer, module: Any, observations: Tree, actions: Tensor) -> None:
        assert self._envs is not None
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
            rate = min(_MAX_RATE, self._envs.frames_per_second(0) / action_repeat(self._envs.config))
            write_mp4(stem.with_suffix(".mp4"), frames, (frames[0].shape[1], frames[0].shape[0]), rate)
            for logger in trainer.loggers:
                log_video(logger, "dream/video", stem.with_suffix(".mp4"), trainer.global_step)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if self._envs is not None:
            self._envs.close()
            self._envs = None
