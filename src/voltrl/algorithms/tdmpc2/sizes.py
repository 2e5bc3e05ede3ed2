"""The paper's five model sizes, named by their millions of parameters."""

from dataclasses import dataclass, replace

from voltrl.errors import require

SIMNORM_GROUP = 8


@dataclass(frozen=True)
class Sizes:
    encoder_width: int
    encoder_layers: int
    width: int
    latent_size: int
    num_q: int
    task_size: int = 96


_PRESETS = {
    1: Sizes(256, 2, 384, 128, 2),
    5: Sizes(256, 2, 512, 512, 5),
    19: Sizes(1024, 3, 1024, 768, 5),
    48: Sizes(1792, 4, 1792, 768, 5),
    317: Sizes(4096, 5, 4096, 1376, 8),
}
_ON_MT30 = {5: {"task_size": 64}, 19: {"task_size": 64, "latent_size": 512}, 48: {"task_size": 64}}


def sizes_of(size: int, tasks: int, **given: int | None) -> Sizes:
    """The preset, as published for 30 tasks if there are that many, with the `given` values that are not None."""
    require(size in _PRESETS, f"model.size is one of {', '.join(map(str, _PRESETS))}, not {size}.")
    changes = (_ON_MT30.get(size, {}) if tasks == 30 else {}) | {k: v for k, v in given.items() if v is not None}
    sizes = replace(_PRESETS[size], **changes)
    require(
        sizes.latent_size % SIMNORM_GROUP == 0,
        f"model.latent_size must be a multiple of SimNorm's groups of {SIMNORM_GROUP}, and is {sizes.latent_size}.",
    )
    return sizes if tasks else replace(sizes, task_size=0)
