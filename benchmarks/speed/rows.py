"""What is compared with what. Sizes that a peer's file does not repeat are the defaults of both sides."""

from typing import NamedTuple


class Side(NamedTuple):
    """Calls `speed.MODULE.FUNCTION(laps, *arguments)`. A lap is so many `ticks`, and `warmup` ticks come first."""

    module: str
    function: str
    ticks: int
    warmup: int
    arguments: tuple[str, ...] = ()


class Row(NamedTuple):
    """A lap of either side does `units` of work. With no `peer`, the ratio is our share of the matrix-product rate."""

    name: str
    target: float
    against: str
    unit: str
    units: int
    ours: Side
    peer: Side | None
    laps: int = 5
    counts_flops: bool = True


class MATRIX_RATE:
    SIZE, PRODUCTS = 2048, 3
    side, flops = Side("ours", "matrix_product", PRODUCTS, PRODUCTS, (str(SIZE),)), PRODUCTS * 2 * SIZE**3


def fit(ticks: int, warmup: int, *settings: str, function: str = "fit") -> Side:
    """Updates of `voltrl train`, with its default callbacks and no evaluation within a lap."""
    return Side("ours", function, ticks, warmup, tuple(" ".join(settings).split()))


SB3, SHEEPRL, TORCHRL = "Stable-Baselines3", "SheepRL", "TorchRL"
VECTORS, IMAGES = "env.id=speed.tasks:Vectors-v0", "env.id=speed.tasks:Images-v0"
SAC = "experiment=sac env.id=Hopper-v4 model.width=256 model.lr=3e-4"
PPO = (  # Stable-Baselines3's defaults
    "experiment=ppo_hopper env.id=CartPole-v1 data.num_envs=1 data.length=2048 data.batch_size=64 "
    "model.normalize_observations=false model.normalize_rewards=false"
)
IMPALA = "experiment=ppo_paper data.num_envs=32 data.length=32 data.batch_size=512"
DREAMER = "experiment=dreamer_paper model.size=1m data.num_envs=1 data.train_ratio=1024 data.capacity=10000"
TDMPC2 = f"experiment=tdmpc2_paper {VECTORS} model.episodic=false data.warmup_steps=1000 data.warmup_updates=1000000"
QTRANSFORMER = "experiment=qtransformer_paper data.dataset=random.hdf5"
GAC = f"experiment=gac_paper {VECTORS} data.dataset=random.hdf5 data.capacity=10000 model.head_start=0"

_ROWS = [
    Row("sac", 1.5, SB3, "steps/s", 300, fit(300, 200, SAC), Side("sb3", "sac", 300, 1200)),
    Row("ppo", 2, SB3, "steps/s", 2048, fit(320, 320, PPO), Side("sb3", "ppo_cartpole", 1, 2)),
    Row("ppo_hopper", 2, SB3, "steps/s", 4096, fit(320, 160, "experiment=ppo_hopper"), Side("sb3", "ppo_hopper", 2, 2)),
    Row("ppo_impala", 1.5, SB3, "steps/s", 1024, fit(6, 6, IMPALA), Side("sb3", "ppo_impala", 1, 2), laps=3),
    *(
        Row(
            name,
            1.5,
            SHEEPRL,
            "updates/s",
            n,
            fit(n, 2, DREAMER, task),
            Side("sheep", "dreamer", n, 2, (task,)),
        )
        for name, task, n in (("dreamer_state", VECTORS, 4), ("dreamer_pixels", IMAGES, 1))
    ),
    Row("tdmpc2_update", 1.5, TORCHRL, "updates/s", 5, fit(5, 3, TDMPC2), Side("torch_rl", "update", 5, 3)),
    Row("tdmpc2_plan", 1.5, TORCHRL, "plans/s", 5, Side("ours", "plan", 5, 2), Side("torch_rl", "plan", 5, 2)),
    *(
        Row(
            name,
            target,
            against,
            "batches/s",
            5,
            Side("ours", "greedy", 5, 3),
            Side("ours", "greedy_without_cache", 5, 2, (how,)),
        )
        for name, target, against, how in (
            ("qtransformer_action", 4, "six full passes", "all"),
            ("qtransformer_prefixes", 4, "six passes that grow", "prefix"),
        )
    ),
    Row("qtransformer_update", 0.7, "the matrix-product rate", "updates/s", 10, fit(10, 3, QTRANSFORMER), None),
    Row(
        "gac_update",
        2,
        "ours with a full Jacobian",
        "updates/s",
        4,
        fit(4, 2, GAC),
        fit(4, 2, GAC, "model._target_=speed.ours.JacobianGAC"),
    ),
    Row("gac_gradients", 10, "a whole update", "calls/s", 4, Side("ours", "gradients", 4, 2), fit(4, 2, GAC)),
    Row(
        "trainer",
        0.93,
        "a bare loop",
        "updates/s",
        100,
        fit(100, 100, SAC),
        fit(100, 100, SAC, function="bare"),
        laps=11,
    ),
]
ROWS = {row.name: row for row in _ROWS}

_ON_CUDA = {
    "sac": (SAC, 300, 5),
    "tdmpc2": (f"{TDMPC2} data.warmup_updates=0", 20, 5),  # a plan and an update
    "dreamer": (f"{DREAMER} {VECTORS}", 10, 1),
    "qtransformer": (QTRANSFORMER, 100, 1),
}
_MODES = {"compiled": "compile=true", "bf16": "compile=true trainer.precision=bf16-mixed"}
CUDA_ROWS = {
    f"{name}_{mode}": Row(
        f"{name}_{mode}", target, "ours, eager", "updates/s", n, fit(n, n, run, how), fit(n, n, run), counts_flops=False
    )
    for name, (run, n, target) in _ON_CUDA.items()
    for mode, how in _MODES.items()
}
