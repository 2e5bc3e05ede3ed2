"""Measure how well Go1 follows its joystick, against a robot that stands still.

    python benchmarks/go1.py [--episodes 50] [--video FILE.mp4] CHECKPOINT ...

An error is the mean distance between the commanded velocity and the true one, in the robot's own frame. A robot that
falls is charged the error of standing still for the rest of its 1,000 steps. The video shows the first checkpoint.
Under Mesa, EnvPool renders only with LD_PRELOAD="libGLdispatch.so.0 libEGL.so.1 libOpenGL.so.0".
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import envpool
import numpy as np
from PIL import Image, ImageDraw

import voltrl
from voltrl.evaluation.filming import write_mp4

TASK, SEED, STEPS, RATE = "Go1JoystickFlatTerrain-v1", 12345, 1000, 50
COMMAND, VELOCITY = [45, 46, 47], [57, 58, 50]
"""Where `privileged_state` has the forward, sideways and turning velocity: as commanded, and as it is without noise."""
VIDEO_SIZE = 480, 360

Act = Callable[[dict[str, np.ndarray]], np.ndarray]


def measure(act: Act, episodes: int) -> dict[str, float]:
    pool = envpool.make_gymnasium(TASK, num_envs=episodes, seed=SEED)
    observation, is_up = pool.reset()[0], np.ones(episodes, bool)
    returns, errors = np.zeros(episodes), []
    for _ in range(STEPS):
        command = observation["privileged_state"][:, COMMAND]
        observation, reward, terminated, *_ = pool.step(act({"state": observation["state"]}))
        errors.append(command - is_up[:, None] * observation["privileged_state"][:, VELOCITY])
        returns += is_up * reward
        is_up &= ~terminated
    error = np.concatenate(errors)
    linear, turning = np.linalg.norm(error[:, :2], axis=1).mean(), np.abs(error[:, 2]).mean()
    return {"return": returns.mean(), "m/s": linear, "rad/s": turning, "falls": (~is_up).sum()}


def frames(act: Act) -> Iterator[np.ndarray]:
    """Every second step of one episode, with the two velocities written on it."""
    width, height = VIDEO_SIZE
    pool = envpool.make_gymnasium(TASK, seed=SEED, render_mode="rgb_array", render_width=width, render_height=height)
    observation = pool.reset()[0]
    for step in range(STEPS):
        observation = pool.step(act({"state": observation["state"]}))[0]
        if step % 2 == 0:
            picture, values = Image.fromarray(pool.render()[0]), observation["privileged_state"][0]
            for line, (name, places) in enumerate({"command": COMMAND, "velocity": VELOCITY}.items()):
                text = "{}: forward {:+.1f}, left {:+.1f}, turn {:+.1f}".format(name, *values[places])
                ImageDraw.Draw(picture).text((8, 8 + 18 * line), text, "black", font_size=15)
            yield np.asarray(picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--video", type=Path)
    arguments = parser.parse_args()
    players: dict[str, Act] = {"standing still": lambda observation: np.zeros((len(observation["state"]), 12))}
    players |= {path: voltrl.load_policy(path).act for path in arguments.checkpoints}
    print("| Policy | Return | Error in m/s | Error in rad/s | Falls |\n|---|---|---|---|---|")
    for name, act in players.items():
        print("| {} | {:.1f} | {:.2f} | {:.2f} | {} |".format(name, *measure(act, arguments.episodes).values()))
    if arguments.video:
        policy = voltrl.load_policy(arguments.checkpoints[0])
        write_mp4(arguments.video, frames(policy.act), VIDEO_SIZE, RATE / 2)


if __name__ == "__main__":
    main()
