"""SheepRL's side, through its own command line, with logging, timers, checkpoints and memory maps off."""

import sys

import torch
from sheeprl.algos.dreamer_v3_5 import dreamer_v3_5
from sheeprl.cli import run

from speed.laps import Laps


def dreamer(laps: Laps, task: str) -> None:
    """One step of the task for each update."""
    write_states = dreamer_v3_5.write_latent_states

    def last_part_of_an_update(*arguments: object) -> None:
        write_states(*arguments)
        laps.tick()

    dreamer_v3_5.write_latent_states = last_part_of_an_update
    images, vectors = ("[rgb]", "[]") if "Images" in task else ("[]", "[state]")
    sys.argv[1:] = f"""
        exp=dreamer_v3_5 algo=dreamer_v3_5_1M env=gym {task} env.num_envs=1 env.sync_env=true env.capture_video=false
        algo.cnn_keys.encoder={images} algo.mlp_keys.encoder={vectors} algo.replay_ratio=1 algo.learning_starts=1088
        buffer.size=10000 buffer.memmap=false buffer.checkpoint=false metric.log_level=0 metric.disable_timer=true
        checkpoint.every=100000000 fabric.accelerator={laps.device} num_threads={torch.get_num_threads()}
    """.split()
    run()
