"""Train each recipe with several seeds, and print its row of docs/recipes.md."""

from typing import Any

from trials import Trial, command_line, measure_rows, parse, print_header, print_row, rounded

EPISODES = "callbacks.evaluation.episodes=100"
BLIND = 'env.wrappers=[{entry_point:"gymnasium.wrappers:FilterObservation",kwargs:{filter_keys:[joints]}}]'
CUE = ["experiment=ppo", "env.id=voltrl/Cue-v0", "env_steps=61440"]
QTRANSFORMER_REACH = ["experiment=qtransformer_language", "data.dataset=reach-scripted-local", "trainer.max_steps=1500"]
RECIPES = {
    "qtransformer": ["experiment=qtransformer", "data.dataset=hopper-medium-local"],
    "qtransformer_bc": ["experiment=qtransformer_bc", "data.dataset=hopper-medium-local"],
    "qtransformer_pendulum": ["experiment=qtransformer_pendulum"],
    "qtransformer_bc_pendulum": [
        "experiment=qtransformer_bc",
        "data.dataset=pendulum-random-local",
        "model.bins=16",
        "trainer.max_steps=10000",
    ],
    "sac": ["experiment=sac"],
    "tdmpc2": ["experiment=tdmpc2"],
    "tdmpc2_terminating": ["experiment=tdmpc2", "env.id=InvertedPendulum-v5"],
    "tdmpc2_multitask": ["experiment=tdmpc2_multitask"],
    **{name: [f"experiment={name}"] for name in ("dreamer", "dreamer_v1", "dreamer_pixels", "dreamer_v1_pixels")},
    "gac": ["experiment=gac"],
    **{name: [f"experiment={name}"] for name in ("ppo", "daac", "ppg", "dcpg", "ddcpg", "ppo_hopper")},
    "ppo_cartpole": ["experiment=ppo", "env.id=CartPole-v1", "env_steps=98304"],
    "qtransformer_language": ["experiment=qtransformer_language"],
    "sac_pixels": ["experiment=sac_pixels", EPISODES],
    "sac_blind": ["experiment=sac_pixels", EPISODES, BLIND],
    "ppo_pixels": ["experiment=ppo", "env.id=voltrl/Reach-v0", "env_steps=204800"],
    "qtransformer_pixels": [*QTRANSFORMER_REACH, EPISODES],
    "ppo_cue": [*CUE, "model.recurrent=true"],
    "ppo_cue_plain": CUE,
}


def cell(result: dict[str, Any]) -> str:
    """For Procgen: the return on training levels, that on unseen ones, and the value's bias."""
    if training := result.get("training_levels"):
        return f"{training['return_mean']:.1f} / {result['return_mean']:.1f} / {result['value']['bias']:+.2f}"
    return f"{rounded(result['return_mean'])} ± {rounded(result['return_std'])}"


def main() -> None:
    parser = command_line(__doc__, "learning")
    parser.add_argument("--dataset", help="replaces the data of offline recipes")
    options = parse(parser, RECIPES)
    own_data = [f"data.dataset={options.dataset}"] if options.dataset else []

    def train(name: str, trial: Trial) -> dict[str, Any]:
        trial.train("run", *RECIPES[name], *own_data)
        return trial.result("run")

    print_header("Run", "Data", *(f"Seed {seed}" for seed in options.seeds), "Minutes")
    for name, results in measure_rows(options, train):
        data = "" if results[0]["data_return"] is None else rounded(results[0]["data_return"])
        minutes = [result["wall_seconds"] / 60 for result in results]
        print_row(f"`{name}`", data, *map(cell, results), f"{min(minutes):.1f}–{max(minutes):.1f}")
        for task in results[0].get("tasks", ()):
            print_row(task, "", *(cell(result["tasks"][task]) for result in results), "")


if __name__ == "__main__":
    main()
