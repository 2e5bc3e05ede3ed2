"""What is compared with what. Sizes that a peer's file does not repeat are the defaults of both sides."""

from typing import Any, NamedTuple


class Side(NamedTuple):
    """Calls `speed.MODULE.FUNCTION(laps, *arguments)`. A lap is so many `ticks`, and `warmup` ticks come first."""

    module: str
    function: str
    ticks: int
    warmup: int
    arguments: tuple[Any, ...] = ()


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

    @property
    def counts_flops(self) -> bool:
        """Only where the matrix products are large is our share of their rate worth knowing."""
        return self.name in _BOUND_BY_PRODUCTS


class MATRIX_RATE:
    SIZE, PRODUCTS = 2048, 3
    flops = PRODUCTS * 2 * SIZE**3

    @classmethod
    def sides(cls, device: str) -> dict[str, Side]:
        libraries = ("torch.mm", "oneDNN", "NumPy") if device == "cpu" else ("torch.mm",)
        return {
            name: Side("matrix", "product", cls.PRODUCTS, cls.PRODUCTS, (name, str(cls.SIZE))) for name in libraries
        }


def fit(ticks: int, warmup: int, *settings: str) -> Side:
    """Updates of `voltrl train`, with its default callbacks and compilation, and no evaluation within a lap."""
    return Side("ours", "fit", ticks, warmup, tuple(" ".join(settings).split()))


SB3, SBX, SHEEPRL, TORCHRL, D3RLPY = "Stable-Baselines3", "SBX", "SheepRL", "TorchRL", "d3rlpy"
RSL_RL, REJAX = "rsl_rl", "Rejax"
PENDULUMS = "env.id=speed.pendulums:Pendulums-v0"
VECTORS, IMAGES = "env.id=speed.tasks:Vectors-v0", "env.id=speed.tasks:Images-v0"
SAC = "experiment=sac env.id=Hopper-v4 model.width=256 model.lr=3e-4"
PPO = (  # Stable-Baselines3's defaults
    "experiment=ppo_hopper env.id=CartPole-v1 data.num_envs=1 data.length=2048 data.batch_size=64 "
    "model.normalize_observations=false model.normalize_rewards=false"
)
IMPALA = "experiment=ppo_paper data.num_envs=32 data.length=32 data.batch_size=512"
DREAMER = "experiment=dreamer_paper model.size=1m data.num_envs=1 data.train_ratio=1024 data.capacity=10000"
TDMPC2 = f"experiment=tdmpc2_paper {VECTORS} model.episodic=false data.warmup_steps=1000 data.warmup_updates=1000000"
RANDOM = "data.dataset=random.hdf5"
QTRANSFORMER = f"experiment=qtransformer_paper {RANDOM}"
DQN = (  # Stable-Baselines3's defaults, with an update for every four steps
    "experiment=dqn model.width=64 model.double=false model.duelling=false model.lr=1e-4 model.lr_decay=false "
    "model.target_every=2500 model.epsilon_updates=1 data.num_envs=1 data.n_step=1 data.batch_size=32"
)
SAC_1024 = (  # two updates for each step of the batch, as in FlashSAC
    f"experiment=sac {PENDULUMS} model.width=256 model.lr=3e-4 data.num_envs=1024 data.batch_size=2048 "
    f"data.warmup_steps=4096 data.updates_per_step={2 / 1024}"
)


def batched_ppo(targets: tuple[float, float], rollouts: int, copies: int, length: int, epochs: int) -> list[Row]:
    """Return the rows against rsl_rl and Rejax. An epoch has four minibatches, and a lap has so many `rollouts`."""
    settings = (
        f"experiment=ppo_hopper {PENDULUMS} data.num_envs={copies} data.length={length} data.epochs={epochs} "
        f"data.batch_size={copies * length // 4} model.value_clip=0.2 model.entropy_weight=0.01 "
        "model.normalize_observations=false model.normalize_rewards=false"
    )
    ours, steps = fit(rollouts * epochs * 4, 2 * epochs * 4, settings), rollouts * copies * length
    rsl, rejax = (Side(module, "ppo", rollouts, 2, (copies, length, epochs, 4)) for module in ("rsl", "rejax"))
    return [
        Row(f"ppo_{copies}", targets[0], RSL_RL, "steps/s", steps, ours, rsl),
        Row(f"ppo_{copies}_rejax", targets[1], REJAX, "steps/s", steps, ours, rejax),
    ]


_SAC, _PPO, _PPO_HOPPER = fit(300, 200, SAC), fit(320, 320, PPO), fit(320, 160, "experiment=ppo_hopper")
_ROWS = [
    Row("sac", 2, SB3, "steps/s", 300, _SAC, Side("sb3", "sac", 300, 1200)),
    Row("sac_sbx", 1, SBX, "steps/s", 300, _SAC, Side("sbx", "sac", 300, 1200)),
    Row("ppo", 3, SB3, "steps/s", 2048, _PPO, Side("sb3", "ppo_cartpole", 1, 2)),
    Row("ppo_sbx", 2, SBX, "steps/s", 2048, _PPO, Side("sbx", "ppo_cartpole", 1, 3)),
    Row("ppo_hopper", 1.7, SB3, "steps/s", 4096, _PPO_HOPPER, Side("sb3", "ppo_hopper", 2, 2)),
    Row("ppo_hopper_sbx", 1.2, SBX, "steps/s", 4096, _PPO_HOPPER, Side("sbx", "ppo_hopper", 2, 3)),
    *batched_ppo((3, 0.6), 20, copies=64, length=64, epochs=4),
    *batched_ppo((1.5, 0.8), 2, copies=4096, length=24, epochs=5),
    Row("sac_1024", 1.5, RSL_RL, "steps/s", 20480, fit(40, 10, SAC_1024), Side("rsl", "sac", 20, 10, (1024, 2, 2048))),
    Row("ppo_impala", 1.5, SB3, "steps/s", 1024, fit(6, 6, IMPALA), Side("sb3", "ppo_impala", 1, 2), laps=3),
    *(
        Row(name, target, SHEEPRL, "updates/s", n, fit(n, 2, DREAMER, task), Side("sheep", "dreamer", n, 2, (task,)))
        for name, target, task, n in (("dreamer_state", 2.5, VECTORS, 4), ("dreamer_pixels", 1.5, IMAGES, 1))
    ),
    Row("tdmpc2_update", 2.5, TORCHRL, "updates/s", 5, fit(5, 3, TDMPC2), Side("torch_rl", "update", 5, 3)),
    Row("tdmpc2_plan", 2.5, TORCHRL, "plans/s", 5, Side("ours", "plan", 5, 2), Side("torch_rl", "plan", 5, 2)),
    *(
        Row(
            name,
            2,
            D3RLPY,
            "updates/s",
            300,
            fit(300, 200, f"experiment={name}_paper {RANDOM}"),
            Side("d3", name, 300, 200),
        )
        for name in ("iql", "td3bc")
    ),
    Row("dqn", 2, SB3, "steps/s", 4000, fit(1000, 3000, DQN), Side("sb3", "dqn", 1000, 3000)),
    Row(
        "dqn_4_envs",
        2,
        SB3,
        "steps/s",
        4000,
        fit(1000, 3000, DQN, "data.num_envs=4"),
        Side("sb3", "dqn", 1000, 3000, ("4",)),
    ),
    Row("qtransformer_update", 0.6, "the best matrix rate", "updates/s", 10, fit(10, 3, QTRANSFORMER), None),
]
ROWS = {row.name: row for row in _ROWS}
_BOUND_BY_PRODUCTS = {"sac", "sac_1024", "ppo_impala", "dreamer_state", "dreamer_pixels", "qtransformer_update"}
_BOUND_BY_PRODUCTS |= {"tdmpc2_update", "tdmpc2_plan"}

_ON_CUDA = {
    "sac": (SAC, 300, 5),
    "tdmpc2": (f"{TDMPC2} data.warmup_updates=0", 20, 5),  # a plan and an update
    "dreamer": (f"{DREAMER} {VECTORS}", 10, 1),
    "qtransformer": (QTRANSFORMER, 100, 1),
}
_MODES = {"compiled": "compile=true", "bf16": "compile=true trainer.precision=bf16-mixed"}
CUDA_ROWS = {
    f"{name}_{mode}": Row(
        f"{name}_{mode}",
        target,
        "ours, eager",
        "updates/s",
        n,
        fit(n, n, run, how),
        fit(n, n, run, "compile=false"),
    )
    for name, (run, n, target) in _ON_CUDA.items()
    for mode, how in _MODES.items()
}
