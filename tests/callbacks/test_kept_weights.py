"""`callbacks.checkpoints.keep` saves the weights of each evaluation."""

from pathlib import Path

import pytest
import torch

import voltrl
from voltrl.checkpoint.format import read_checkpoint
from voltrl.cli.main import run
from voltrl.errors import UserError

from support import POINT, last_checkpoint, metrics, result, train, train_until

KEEP = "callbacks.checkpoints.keep"


def kept(folder):
    return [int(path.stem[7:]) for path in sorted(Path(folder, "checkpoints", "weights").glob("update-*.ckpt"))]


def test_each_file_repeats_its_evaluation_and_starts_a_run_but_does_not_resume_one():
    train("run", *POINT, f"{KEEP}=all")
    logged = {int(row["step"]): float(row["eval/return_mean"]) for row in metrics("run") if "eval/return_mean" in row}
    assert kept("run") == list(logged) == [10, 20, 30]
    middle = "run/checkpoints/weights/update-00000020.ckpt"
    run(["eval", f"ckpt_path={middle}", "run_dir=again", "seed=0"])
    assert (result("again")["updates"], result("again")["return_mean"]) == (20, pytest.approx(logged[20]))
    assert not {"optimizer_states", "loops", "SACDataModule", "ReplayDataModule"} & read_checkpoint(middle).keys()
    final = voltrl.load_model(middle.replace("20", "30")).state_dict()
    torch.testing.assert_close(final, last_checkpoint("run")["state_dict"], rtol=0, atol=0)
    assert result(train("new", *POINT, f"init_from={middle}", "trainer.max_steps=1"))["updates"] == 1
    with pytest.raises(UserError, match="init_from="):
        train("resumed", *POINT, f"ckpt_path={middle}")


def test_the_latest_are_kept_across_a_stop_and_none_is_deleted_when_no_more_are_kept():
    train_until(25, "run", *POINT, f"{KEEP}=2")
    assert kept("run") == [10, 20]
    Path("run/checkpoints/weights/update-mine.txt").touch()
    assert kept(train("run", *POINT, f"{KEEP}=2")) == [20, 30]
    assert kept(train("run", *POINT, "trainer.max_steps=40", f"{KEEP}=0")) == [20, 30]
    assert Path("run/checkpoints/weights/update-mine.txt").exists()


def test_true_means_all():
    assert kept(train("run", *POINT, f"{KEEP}=true")) == [10, 20, 30]


@pytest.mark.parametrize("value", ["-1", "some", "1.5"])
def test_another_value_is_refused(value):
    with pytest.raises(UserError, match="keep"):
        train("run", *POINT, f"{KEEP}={value}")
