"""In these tasks a white hand moves over a table with coloured blocks. Only the camera shows where those are."""

from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces

from voltrl.errors import require

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "yellow": (255, 255, 0)}
SPEED = 0.25
"""The table spans [−1, 1] along both axes, and the hand moves up to this far along each in a step."""
WORDINGS = {
    "seen": (
        *("go to the {} block", "move to the {} one", "touch the {} square", "reach for the {} object"),
        *("pick up the {} cube", "the {} block is your goal", "find the {} thing", "please get me the {} item"),
        *("head for {}", "put your hand on the {} piece", "I want the {} box", "grab whatever is {}"),
        *("approach the {} target", "can you tap the {} tile?", "{} block", "drive the arm towards the {} marker"),
    ),
    "unseen": (
        *("fetch the {} brick", "could you press the {} button?", "navigate until you hit something {}"),
        *("select the shape that is painted {}", "the one to visit now is {}", "bump into the {} toy, quickly"),
    ),
}

_TOUCHING, _APART, _WHITE = 0.2, 0.6, (255, 255, 255)

Step = tuple[dict[str, Any], float, bool, bool, dict[str, Any]]


class _Table(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012 (Gymnasium's own attribute)

    def __init__(self, size: int, render_mode: str | None, **parts: spaces.Space) -> None:
        self.size, self.render_mode = size, render_mode
        self.observation_space = spaces.Dict({"camera": spaces.Box(0, 255, (size, size, 3), np.uint8), **parts})
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)

    def render(self) -> Any:
        image, half = np.zeros((self.size, self.size, 3), np.uint8), self.size // 16
        things = zip((*self._blocks, self._hand), (*(COLOURS[name] for name in self._colours), _WHITE), strict=True)
        for place, colour in things:
            row, column = np.rint((place + 1) / 2 * self.size).astype(int)
            image[max(0, row - half) : row + half, max(0, column - half) : column + half] = colour
        return image

    def _lay_out(self, blocks: int) -> None:
        """Place the hand and the blocks well apart. The first block is the goal."""
        while True:
            places = self.np_random.uniform(-0.75, 0.75, (1 + blocks, 2))
            if np.linalg.norm(places[:, None] - places, axis=-1)[np.triu_indices(1 + blocks, 1)].min() > _APART:
                break
        self._hand, self._blocks = places[0], places[1:]
        self._colours = self.np_random.permutation(list(COLOURS))[:blocks].tolist()

    def _move(self, action: np.ndarray) -> np.ndarray:
        """Return the hand's new distance from each block."""
        self._hand = np.clip(self._hand + SPEED * action, -0.9, 0.9)
        return np.linalg.norm(self._blocks - self._hand, axis=-1)


class Reach(_Table):
    """Move the hand onto the block, and keep it there. The reward is 1 on the block, and falls to 0 half a table away.

    The observation has the `camera` and the hand's position as `joints`.
    """

    def __init__(self, size: int = 32, render_mode: str | None = None) -> None:
        super().__init__(size, render_mode, joints=spaces.Box(-1, 1, (2,), np.float32))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self._lay_out(1)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Step:
        reward = max(0.0, 1 - float(self._move(action)[0]))
        return self._observe(), reward, False, False, {}

    def _observe(self) -> dict[str, Any]:
        return {"camera": self.render(), "joints": self._hand.astype(np.float32)}


class Instructed(_Table):
    """An `instruction` names one of three blocks. Touching any block ends the episode, and the named one earns 1.

    Args:
        wordings: The `unseen` ones are kept out of the generated dataset, to test a policy on.
        shuffled: The instruction names one of the blocks at random, whichever is the goal. That leaves a chance of 1/3.
    """

    def __init__(
        self,
        size: int = 32,
        wordings: Literal["seen", "unseen"] = "seen",
        shuffled: bool = False,
        render_mode: str | None = None,
    ) -> None:
        require(wordings in WORDINGS, f"env.kwargs.wordings is seen or unseen, not {wordings}.")
        super().__init__(size, render_mode, instruction=spaces.Text(64, charset=bytes(range(32, 127)).decode()))
        self.wordings, self.shuffled = WORDINGS[wordings], shuffled

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self._lay_out(3)
        wording, named = self.np_random.integers([len(self.wordings), 3 if self.shuffled else 1])
        self._instruction = self.wordings[wording].format(self._colours[named])
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Step:
        touched = self._move(action) < _TOUCHING
        return self._observe(), float(touched[0]), bool(touched.any()), False, {"success": bool(touched[0])}

    def _observe(self) -> dict[str, Any]:
        return {"camera": self.render(), "instruction": self._instruction}
