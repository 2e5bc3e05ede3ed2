"""Filming an episode at each evaluation."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger, TensorBoardLogger, WandbLogger

from voltrl.callbacks.checkpoints import stoppable
from voltrl.envs import BatchedEnv, make_envs
from voltrl.envs.suites.procgen_levels import unseen_levels
from voltrl.errors import require
from voltrl.evaluation.filming import film, read_mp4
from voltrl.limits import ImageSize, PositiveInt
from voltrl.system import distributed
from voltrl.system.arguments import check_arguments
from voltrl.training.loop import data_of

_GIF_RATE = 25


class Video(pl.Callback):
    """After each epoch, writes `media/eval-UPDATE.mp4` under the trainer's root folder, and gives it to the loggers.

    A task set gets a file for each task, and the ranks share them out.

    Args:
        enabled: Whether to film at all. `video=true` sets it.
        size: The video's height and width, in pixels.
        max_frames: A video ends after so many frames.
    """

    only_observes = True

    def __init__(self, enabled: bool = True, size: ImageSize = 256, max_frames: PositiveInt = 1000) -> None:
        check_arguments(self, "callbacks.video.")
        self.enabled, self.size, self.max_frames = enabled, size, max_frames
        self._envs: BatchedEnv | None = None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        env = data_of(trainer).env
        require(env is not None or not self.enabled, "video=true needs an environment. Set env.id.")
        if self.enabled and env is not None:
            self._envs = make_envs(unseen_levels(env), render=True, can_resume=False, seed=data_of(trainer).seed)
            self._envs.reset(np.arange(len(self._envs)) == 0, [0])
            self._envs.draw(0, self.size)  # what rendering lacks is reported before any training

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if self._envs is None:
            return
        envs, policy, seed = self._envs, pl_module.policy(), data_of(trainer).seed
        stem = Path(trainer.default_root_dir) / "media" / f"eval-{trainer.global_step:08}"
        tasks = range(distributed.rank(), envs.spec.task_count, distributed.world_size())
        with stoppable(trainer) as check:
            options: dict[str, Any] = {"size": self.size, "max_frames": self.max_frames, "before_step": check}
            ours = {task: film(policy, envs, stem, seed, task, **options) for task in tasks}
        for task, path in (item for paths in distributed.gather(ours) for item in paths.items()):
            for logger in trainer.loggers if trainer.is_global_zero and path.exists() else []:
                name = f"eval/video/{envs.spec.tasks[task].name}" if envs.spec.tasks else "eval/video"
                log_video(logger, name, path, trainer.global_step)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if self._envs is not None:
            self._envs.close()
            self._envs = None


def log_image(logger: Logger, name: str, path: Path, step: int) -> None:
    """For wandb and TensorBoard."""
    if isinstance(logger, WandbLogger):
        logger.log_image(name, [str(path)], step)
    elif isinstance(logger, TensorBoardLogger):
        from PIL import Image

        with Image.open(path) as picture:
            logger.experiment.add_image(name, np.asarray(picture.convert("RGB")), step, dataformats="HWC")


def log_video(logger: Logger, name: str, path: Path, step: int) -> None:
    """For wandb and TensorBoard. Both get the file as it is made here, as their own encoders need moviepy."""
    if isinstance(logger, WandbLogger):
        import wandb

        logger.log_metrics({name: wandb.Video(str(path), format="mp4")}, step)  # type: ignore[dict-item]
    elif isinstance(logger, TensorBoardLogger):
        from PIL import Image
        from tensorboard.compat.proto.summary_pb2 import Summary

        (frames, rate), gif = read_mp4(path), io.BytesIO()
        stride = max(1, round(rate / _GIF_RATE))
        first, *others = map(Image.fromarray, frames[::stride])
        first.save(gif, "GIF", save_all=True, append_images=others, duration=1000 * stride / rate, loop=0)
        image = Summary.Image(height=first.height, width=first.width, colorspace=3, encoded_image_string=gif.getvalue())
        logger.experiment._get_file_writer().add_summary(Summary(value=[Summary.Value(tag=name, image=image)]), step)
