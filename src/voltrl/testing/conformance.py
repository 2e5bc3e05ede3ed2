"""Every recipe keeps these promises. They are checked on runs of 30 updates, under `debug=tiny`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import pytest
import torch

from voltrl import load_model, load_policy
from voltrl.checkpoint.format import read_checkpoint
from voltrl.cli.config.build import target_of
from voltrl.cli.config.compose import Config, run_with_config
from voltrl.cli.main import run
from voltrl.core import Algorithm
from voltrl.system.arguments import checked, parameters_of
from voltrl.testing.runs import (
    Probe,
    assert_exports,
    assert_same_run,
    differences,
    evaluated_at,
    last_checkpoint,
    learned_state,
    metrics,
    probes,
    result,
    train,
    train_until,
    with_callback,
)
from voltrl.training.metrics import Means

Words = list[str]

CUDA, TWO_RANKS, PROBE = "trainer.accelerator=cuda", "trainer.devices=2", with_callback(Probe)
VALUES = "++callbacks.values._target_=voltrl.callbacks.ValueStatistics"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


class Conformance:
    """A test class that derives from this one checks each recipe in `configs/experiment/`.

    >>> class TestRecipes(Conformance):
    ...     configs = Path(__file__).parents[1] / "configs"

    Attributes:
        configs: The project's folder of configs.
        overrides: Further settings for a recipe's runs, by its name.
        untrained: The recipes whose settings are only checked against their classes, such as those that download data.
    """

    configs: Path
    overrides: Mapping[str, Sequence[str]] = MappingProxyType({})
    untrained: Sequence[str] = ()

    def recipes(self) -> dict[str, Words]:
        """Return the words of the command line that choose each recipe."""
        names = sorted(path.stem for path in self.configs.glob("experiment/*.yaml"))
        assert names, f"{self.configs} has no experiment/*.yaml."
        return {name: [f"--config-dir={self.configs.resolve()}", f"experiment={name}"] for name in names}

    def cases(self) -> list[Any]:
        """Return a `pytest.param` of the words for each recipe that is trained."""
        trained = {name: words for name, words in self.recipes().items() if name not in self.untrained}
        return [pytest.param([*words, *self.overrides.get(name, ())], id=name) for name, words in trained.items()]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "experiment" in metafunc.fixturenames:
            metafunc.parametrize("experiment", self.cases(), scope="class")
        if "recipe" in metafunc.fixturenames:
            metafunc.parametrize("recipe", [pytest.param(words, id=name) for name, words in self.recipes().items()])

    @pytest.fixture(autouse=True)
    def in_a_folder_of_its_own(self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.chdir(tmp_path)

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def on_one_thread(cls) -> Iterator[None]:
        """More threads only slow a tiny run down."""
        threads = torch.get_num_threads()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OMP_NUM_THREADS", "1")
            torch.set_num_threads(1)
            yield
        torch.set_num_threads(threads)

    @pytest.fixture(scope="class")
    @classmethod
    def straight(cls, experiment: Words, tmp_path_factory: pytest.TempPathFactory) -> Path:
        """The uninterrupted run that the others are held to."""
        return train(tmp_path_factory.mktemp("straight"), *experiment, *PROBE)

    @pytest.fixture(scope="class")
    @classmethod
    def two_ranks(cls, experiment: Words, tmp_path_factory: pytest.TempPathFactory) -> Path:
        return train(tmp_path_factory.mktemp("two"), *experiment, TWO_RANKS, *PROBE)

    def test_the_classes_take_the_settings(self, recipe: Words) -> None:
        def check(config: Config, _: Any) -> None:
            for section in ("model", "data"):
                known, takes_any = parameters_of(target_of(section, config[section]))
                given = {key: value for key, value in config[section].items() if not key.startswith("_")}
                checked(given, dict.fromkeys(given if takes_any else known, Any), config[section]["_target_"])

        run_with_config("train", recipe, check)

    def test_leaves_a_complete_run_folder(self, straight: Path) -> None:
        for name in ("config.yaml", "checkpoints/best.ckpt", "media/learning_curve.png"):
            assert (straight / name).stat().st_size > 0
        keys = {"experiment", "env", "seed", "updates", "env_steps", "wall_seconds", "return_std", "episodes", "score"}
        assert keys <= result(straight).keys()
        assert result(straight)["return_mean"] == float(metrics(straight)[-1]["eval/return_mean"])
        assert torch.load(straight / "checkpoints" / "last.ckpt", weights_only=True)["voltrl"]["format"] >= 1

    def test_exports_for_a_batch_of_any_size(self, straight: Path) -> None:
        assert_exports(straight, "pt2")

    def test_update_budget_is_exact(self, straight: Path) -> None:
        assert probes(straight)[0]["updates"] == result(straight)["updates"] == 30

    def test_environment_budget_is_exact(self, experiment: Words, straight: Path) -> None:
        if not (steps := result(straight)["env_steps"]):
            pytest.skip("learns offline")
        longer = train("run", *experiment, f"env_steps={steps + 28}", "data.eval_every=1000")
        assert result(longer)["env_steps"] == steps + 28

    def test_another_seed_gives_other_weights(self, experiment: Words) -> None:
        settings = [*experiment, "trainer.max_steps=1", "callbacks.evaluation.max_length=1"]
        assert differences(*(learned_state(train(seed, *settings, f"seed={seed}"))["weights"] for seed in "01"))

    def test_evaluation_does_not_change_training(self, experiment: Words, straight: Path) -> None:
        """This run also asks the critic about the evaluation's episodes, if there is one to ask."""
        has_critic = type(load_model(straight / "checkpoints/last.ckpt")).critic_value is not Algorithm.critic_value
        values = [VALUES] if has_critic and "value" not in result(straight) else []
        other = train("run", *experiment, "data.eval_every=17", "callbacks.evaluation.episodes=1", *values)
        assert evaluated_at(other) == [17, 30]
        assert differences(learned_state(straight), learned_state(other)) == []
        assert ("value" in result(other)) == has_critic

    def test_resume_is_exact(self, experiment: Words, straight: Path) -> None:
        """So the same seed gives the same bits, too."""
        for update in (7, 10, 29):  # within an epoch, at its end, and just before the last update
            train_until(update, "run", *experiment)
        assert_same_run(straight, train("run", *experiment))

    def test_accumulation_and_another_optimiser_work_and_resume_exactly(self, experiment: Words, capsys: Any) -> None:
        settings = ["trainer.accumulate_grad_batches=2", "data.batch_size=8", "optimizers.all.kind=AdamW"]
        settings += ["trainer.gradient_clip_val=5", "trainer.max_steps=12"]
        train_until(7, "run", *experiment, *settings)
        assert_same_run(train("whole", *experiment, *settings), train("run", *experiment, *settings))
        assert all(state["param_groups"][0]["weight_decay"] > 0 for state in last_checkpoint("run")["optimizer_states"])
        assert (result("run")["updates"], evaluated_at("run")) == (12, [10, 12])
        assert "no optimiser has" not in capsys.readouterr().out

    def test_two_ranks_agree_and_see_different_data(self, two_ranks: Path, straight: Path) -> None:
        first, second = probes(two_ranks)
        assert differences(first["weights"], second["weights"]) == []
        assert differences(first["batch"], second["batch"])
        assert 2 * len(first["batch"]["action"]) == len(probes(straight)[0]["batch"]["action"])
        for key in ("updates", "env_steps", "episodes"):
            assert result(two_ranks)[key] == result(straight)[key]

    def test_resume_is_exact_on_two_ranks(self, experiment: Words, two_ranks: Path) -> None:
        train_until(13, "run", *experiment, TWO_RANKS)
        assert_same_run(two_ranks, train("run", *experiment, TWO_RANKS))

    @pytest.mark.parametrize(
        ("accelerator", "precision"),
        [("cpu", "bf16-mixed"), *(pytest.param("cuda", each, marks=needs_gpu) for each in ("bf16-mixed", "16-mixed"))],
    )
    def test_mixed_precision_runs_with_its_losses_in_float32(
        self, experiment: Words, straight: Path, precision: str, accelerator: str, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        add, narrow, halves = Means.add, set[str](), (torch.bfloat16, torch.float16)

        def note_types(means: Means, values: dict[str, Any]) -> None:
            narrow.update(name for name, value in values.items() if getattr(value, "dtype", None) in halves)
            add(means, values)

        monkeypatch.setattr(Means, "add", note_types)
        folder = train("run", *experiment, f"trainer.precision={precision}", f"trainer.accelerator={accelerator}")
        assert (last_checkpoint(folder)["run"]["layout"]["precision"], narrow) == (precision, set())
        assert all(math.isfinite(float(value)) for row in metrics(folder) for value in row.values())
        assert differences(learned_state(straight)["weights"], learned_state(folder)["weights"])

    @pytest.mark.parametrize("name", ["last.ckpt", "best.ckpt"])
    def test_checkpoint_alone_reproduces_its_evaluation(self, straight: Path, two_ranks: Path, name: str) -> None:
        for folder in (straight, two_ranks):
            Path("alone.ckpt").write_bytes((folder / "checkpoints" / name).read_bytes())
            run(["eval", "ckpt_path=alone.ckpt", "run_dir=evaluated", "seed=0"])
            logged = {int(row["step"]): row for row in metrics(folder) if "eval/return_mean" in row}
            step = read_checkpoint("alone.ckpt")["global_step"]
            assert result("evaluated")["return_mean"] == float(logged[step]["eval/return_mean"])
            if name == "last.ckpt" or not load_model("alone.ckpt").sees_reward:
                assert step == 30
            else:
                column = f"eval/{'training_levels/' if 'training_levels' in result(folder) else ''}return_mean"
                assert float(logged[step][column]) == max(float(row[column]) for row in logged.values())

    @needs_gpu
    def test_a_run_moves_between_gpu_and_cpu(self, experiment: Words) -> None:
        train_until(7, "run", *experiment, CUDA)
        train_until(14, "run", *experiment)
        assert result(train("run", *experiment, CUDA))["updates"] == 30
        assert load_policy("run/checkpoints/last.ckpt").device.type == "cpu"

    @needs_two_gpus
    def test_two_gpus_agree(self, experiment: Words) -> None:
        train_until(13, "run", *experiment, CUDA, TWO_RANKS)
        first, second = probes(train("run", *experiment, CUDA, TWO_RANKS, *PROBE))
        assert differences(first["weights"], second["weights"]) == []
        assert differences(first["batch"], second["batch"])
