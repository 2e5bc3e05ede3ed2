"""Has robomimic's and LeRobot's own writers store a few made-up episodes. README.md says how to run it.

Steps are numbered through all episodes. Step n has the state (n, −n), the action (n / 16, 0.5), and the red value 20 n.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock, patch

import numpy as np

LENGTHS = (3, 4, 5)
TASKS = ("lift the cube", "öffne die Tür", "lift the cube")


def picture(number, height, width):
    """The left half is red, by the step's number. The right half is blue."""
    image = np.zeros((height, width, 3), np.uint8)
    image[:, : width // 2, 0], image[:, width // 2 :, 2] = 20 * number, 200
    return image


def write_lerobot(folder):
    """Version 3 gets no rewards. In version 2, the first and the last episode succeed."""
    from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

    is_v3, axes = CODEBASE_VERSION.startswith("v3"), ["height", "width", "channels"]
    features = {
        "observation.images.top": {"dtype": "video", "shape": (64, 80, 3), "names": axes},
        "observation.images.wrist": {"dtype": "image", "shape": (16, 20, 3), "names": axes},
        "observation.state": {"dtype": "float32", "shape": (2,), "names": None},
        "action": {"dtype": "float32", "shape": (2,), "names": None},
    }
    outcomes = {} if is_v3 else {"next.reward": "float32", "next.done": "bool", "next.success": "bool"}
    features |= {key: {"dtype": dtype, "shape": (1,), "names": None} for key, dtype in outcomes.items()}
    name = f"lerobot-{CODEBASE_VERSION}"
    dataset, number = LeRobotDataset.create(f"voltrl/{name}", 30, features, root=folder / name), 0
    for length, task in zip(LENGTHS, TASKS, strict=True):
        for step in range(length):
            frame = {
                "observation.images.top": picture(number, 64, 80),
                "observation.images.wrist": picture(number, 16, 20),
                "observation.state": np.array([number, -number], np.float32),
                "action": np.array([number / 16, 0.5], np.float32),
            }
            if is_v3:
                dataset.add_frame({**frame, "task": task})
            else:
                values = number / 2, step == length - 1, step == length - 1 and length != 4
                pairs = zip(outcomes.items(), values, strict=True)
                dataset.add_frame(frame | {key: np.array([value], dtype) for (key, dtype), value in pairs}, task)
            number += 1
        dataset.save_episode()
    if is_v3:
        dataset.finalize()
    return name


def write_robomimic(folder):
    """The episodes are demo_1, demo_2 and demo_10. The second fails, and the third succeeds in its last two steps."""
    import h5py

    sys.modules["robomimic.algo"] = MagicMock()  # the writer imports it, and does not use it
    from robomimic.envs.env_base import EnvBase
    from robomimic.scripts import dataset_states_to_obs as script
    from robomimic.utils.file_utils import create_hdf5_filter_key

    facts = {"env_name": "Counter", "type": 2, "env_kwargs": {}}
    env, now = MagicMock(spec=EnvBase), [0]

    def observe(number):
        now[0] = int(number)
        return {"place": np.array([number, -number], float), "camera_image": picture(now[0], 16, 20)}

    env.reset_to = lambda state: observe(state["states"][0])
    env.step = lambda action: (observe(now[0] + 1), 0, False, {})
    env.is_success = lambda: {"task": now[0] in (3, 11, 12)}
    env.get_reward = lambda: float(env.is_success()["task"])
    env.serialize = lambda: facts
    with h5py.File(raw := str(folder / "states.hdf5"), "w") as file:
        episodes = np.split(np.arange(sum(LENGTHS)), np.cumsum(LENGTHS)[:-1])
        for name, numbers in zip(("demo_1", "demo_2", "demo_10"), episodes, strict=True):
            file[f"data/{name}/states"] = numbers[:, None].astype(float)
            file[f"data/{name}/actions"] = np.stack([numbers / 16, numbers * 0 + 0.5], 1)
            file[f"data/{name}"].attrs["num_samples"] = len(numbers)
        file["data"].attrs["env_args"] = json.dumps(facts)
    create_hdf5_filter_key(raw, ["demo_10", "demo_1"], "train")
    settings = dict.fromkeys(["n", "shaped", "camera_names", "camera_height", "camera_width", "exclude_next_obs"])
    settings |= {"copy_rewards": False, "copy_dones": False, "compress": True, "done_mode": 0}
    with patch.object(script.EnvUtils, "create_env_for_data_processing", return_value=env):
        script.dataset_states_to_obs(argparse.Namespace(dataset=raw, output_name="robomimic.hdf5", **settings))
    return "robomimic.hdf5"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        written = {"lerobot": write_lerobot, "robomimic": write_robomimic}[sys.argv[1]](Path(scratch))
        shutil.make_archive(str(Path(__file__).parent / written), "xztar", scratch, written)
