"""A run or an evaluation replaces and deletes only its own files."""

import shutil
from pathlib import Path

import pytest

from voltrl.algorithms.sac import SAC, SACDataModule
from voltrl.callbacks import Checkpoints, Evaluation, MetricsCSV
from voltrl.callbacks.checkpoint_folder import remove_old_weights, remove_unused_files, weights_file
from voltrl.checkpoint.format import read_checkpoint
from voltrl.cli.main import run
from voltrl.data.buffers.segments import write_new_file
from voltrl.errors import UserError

from support import quiet_trainer


def fit(folder, steps, *, seed=0, ckpt_path=None, **options):
    data = SACDataModule("toy_envs:Point-v0", warmup_steps=5, batch_size=4, eval_every=2, seed=seed)
    callbacks = [Evaluation(episodes=1), Checkpoints(**options)]
    place = {"default_root_dir": folder, "logger": MetricsCSV(folder), "enable_checkpointing": True}
    quiet_trainer(max_steps=steps, callbacks=callbacks, **place).fit(SAC(data.spec, width=8), data, ckpt_path=ckpt_path)


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    fit(folder := tmp_path_factory.mktemp("run"), 4, keep="all")
    return folder


@pytest.fixture
def folder(finished):
    return shutil.copytree(finished, Path("run"))


def test_a_script_cannot_write_over_an_earlier_run(folder):
    fit("other", 4, seed=1)
    fit("shorter", 2)
    before = files_of(folder)
    for seed, origin in ((0, None), (1, "other/checkpoints/last.ckpt"), (0, "shorter/checkpoints/last.ckpt")):
        with pytest.raises(UserError, match="holds a run that this one would write over"):
            fit(folder, 6, seed=seed, ckpt_path=origin)
        assert files_of(folder) == before


def test_the_best_checkpoint_of_each_earlier_measure_is_kept_and_can_be_resumed(folder):
    best, last, kept = folder / "checkpoints/best.ckpt", folder / "checkpoints/last.ckpt", []
    for steps, options in ((6, {"mode": "min"}), (8, {"monitor": "eval/length_mean"})):
        kept.append(best.read_bytes())
        fit(folder, steps, ckpt_path=last, **options)
        assert read_checkpoint(best)["global_step"] == steps
    fit(folder, 10, ckpt_path=last, monitor="eval/length_mean")
    earlier = sorted(folder.glob("checkpoints/earlier-best-*.ckpt"))
    assert [path.read_bytes() for path in earlier] == kept
    fit("branch", 6, ckpt_path=earlier[0])


def test_the_clean_up_deletes_only_what_voltrl_wrote(folder):
    directory = folder / "checkpoints"
    theirs = [directory / "replay" / name for name in ("demos.npz", "demos.pt", "000000000000-mine.pt")]
    for path in (*theirs, weights_file(directory, 1)):
        path.write_text("mine")
    (directory / "replay" / "more").mkdir()
    expected = files_of(folder).keys() - {weights_file(directory, 2)}
    for stem in ("000000000040", "000000000040-state", "rollout-00000003"):
        write_new_file(directory, stem, {})
    remove_unused_files(directory, [])
    remove_old_weights(directory, 4, keep=1)
    assert files_of(folder).keys() == expected


@pytest.mark.parametrize(("name", "words"), [("result.json", []), ("media/eval.mp4", ["video=true"])])
def test_eval_keeps_a_foreign_file(finished, name, words):
    Path("media").mkdir()
    Path(name).write_text('{"accuracy": 0.9}')
    with pytest.raises(UserError, match=f"would replace {name}"):
        run(["eval", f"ckpt_path={finished}/checkpoints/last.ckpt", "run_dir=.", *words])
    assert files_of(".") == {Path(name): b'{"accuracy": 0.9}'}
