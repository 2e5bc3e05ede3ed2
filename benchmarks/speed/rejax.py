"""Rejax's side, on gymnax's Pendulum. A tick is one compiled program, which collects a rollout and trains on it."""

import os

from speed.cores import keep_to_cores
from speed.laps import Laps

keep_to_cores(int(os.environ["OMP_NUM_THREADS"]))  # XLA ignores that variable, and starts a thread for each core

import jax  # noqa: E402
from rejax import PPO  # noqa: E402


def ppo(laps: Laps, copies: int, length: int, epochs: int, minibatches: int) -> None:
    sizes = {"num_envs": copies, "num_steps": length, "num_epochs": epochs, "num_minibatches": minibatches}
    algorithm = PPO.create(env="Pendulum-v1", agent_kwargs={"activation": "tanh"}, max_grad_norm=0.5, **sizes)
    iteration, state = jax.jit(algorithm.train_iteration), algorithm.init_state(jax.random.PRNGKey(0))
    while True:
        state = jax.block_until_ready(iteration(state))
        laps.tick()
