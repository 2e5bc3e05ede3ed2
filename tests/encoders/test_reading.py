"""What each part of an observation is taken to be, and how its values reach the networks."""

import numpy as np
import pytest
import torch

from voltrl.core import Box, Discrete, MultiDiscrete, Spec, Text
from voltrl.core.reading import describe, read_as, settled
from voltrl.errors import UserError

from support import train

ACTION = Discrete(2)


@pytest.mark.parametrize(
    ("shape", "dtype", "high", "expected"),
    [
        ((84, 84, 3), "uint8", 255, (3, 84, 84)),
        ((3, 48, 64), "uint8", 255, (3, 48, 64)),
        ((48, 64), "uint8", 255, (1, 48, 64)),
        ((4, 32, 32, 3), "uint8", 255, (12, 32, 32)),
        ((4, 3, 32, 40), "uint8", 255, (12, 32, 40)),
        ((20, 20, 17), "uint8", 1, (17, 20, 20)),
        ((3, 32, 32), "float32", 1, (3, 32, 32)),
        ((64, 64), "float32", np.inf, (1, 64, 64)),
        ((48, 64), "float32", 1, (1, 48, 64)),
        ((20, 39), "float32", np.inf, None),  # a history of vectors
        ((7, 7, 3), "uint8", 255, None),
        ((4096,), "uint8", 255, None),
    ],
)
def test_the_guess(shape, dtype, high, expected):
    assert Box.observed(shape, dtype, 0, high).image_shape == expected


def test_stacked_colour_frames_keep_each_pixel_in_its_place():
    frames = torch.zeros(1, 2, 16, 18, 3, dtype=torch.uint8)
    frames[0, 1, 5, 17, 2] = 9
    assert Box((2, 16, 18, 3), "uint8").pixels(frames).nonzero().tolist() == [[0, 5, 5, 17]]


def test_bytes_and_images_are_scaled_by_their_bounds_and_float_vectors_are_not():
    def read(dtype, low, high, values):
        space = Box.observed(np.shape(values), dtype, low, high)
        values = torch.tensor(np.array([values], dtype))
        return (space.pixels if space.image_shape else space.features)(values).flatten()[:3].tolist()

    assert read("uint8", 0, 1, [0, 1, 1]) == [0, 1, 1]
    assert read("uint8", [0, 2, 7], [4, 10, 7], [1, 8, 7]) == [0.25, 0.75, 0]
    assert read("uint8", 0, 4, np.ones((16, 16))) == [0.25] * 3
    assert read("float32", -1, 1, np.zeros((3, 16, 16))) == [0.5] * 3
    assert read("float32", 0, 8, [1, 2, 4]) == [1, 2, 4]


def test_categories_are_one_hot_and_a_mask_is_no_input():
    tiles = Box.observed((2,), "int64", 1, 3)
    spec = read_as(Spec({"cell": MultiDiscrete((2,), (2, 3), (0, 5)), "tiles": tiles}, ACTION), {"tiles": "category"})
    spec = spec.with_mask()
    given = {"cell": [[1, 5]], "tiles": [[3, 1]], "action_mask": [[1, 1]]}
    features = spec.features({key: torch.from_numpy(part) for key, part in spec.encode_observation(given).items()})
    assert features.tolist() == [[0, 1, 1, 0, 0, 0, 0, 1, 1, 0, 0]]
    assert spec.feature_size == 11


def test_a_stored_spec_keeps_its_reading():
    spec = read_as(Spec(Box.observed((7, 7, 3), "uint8", 0, 10), ACTION), "image_chw")
    restored = Spec.from_dict(settled(spec).to_dict())
    assert describe(restored.observation) == "an image [7, 7, 3], channels first, scaled from [0, 10] to [0, 1]"


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ("image", r"model.read_as=\{joints:vector\}"),
        ({"joint": "vector"}, "Did you mean joints"),
        ({"joints": "picture"}, "takes vector, category, image"),
        ({"joints": "image"}, "too few axes"),
        ({"joints": "category"}, "whole bounds"),
        ({"task": "vector"}, "Only a Box"),
    ],
)
def test_an_impossible_override_is_refused(kinds, message):
    with pytest.raises(UserError, match=message):
        read_as(Spec({"joints": Box((3,)), "task": Text()}, ACTION), kinds)


def test_a_run_prints_each_part_and_follows_an_override(capsys):
    settings = ["env.id=rich_envs:Cameras-v0", "model.read_as={grid:image,depth:vector}", "model.encoder=impala"]
    train("run", "experiment=sac", *settings, "trainer.max_steps=1")
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("Observation")] == [
        "Observation camera: an image [16, 16, 3], channels last, scaled from [0, 255] to [0, 1] → impala",
        "Observation depth: a vector [1, 16, 16], flattened → linear layers",
        "Observation grid: an image [3, 3], scaled from [0, 1] to [0, 1] → impala",
    ]
