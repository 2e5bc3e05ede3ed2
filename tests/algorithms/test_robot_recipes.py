"""The robot recipes keep running statistics and a learning rate, which must compile, resume and agree on all ranks."""

import pytest

from support import SignalAfter, callback, differences, last_checkpoint, learned_state, probes, train, train_until

SHORT = ("env.id=toy_envs:Point-v0", "trainer.max_steps=10", "callbacks.evaluation.max_length=3")
RECIPES = {"ppo_robot": ["model.lr=0.02"], "sac_robot": ["data.updates_per_step=1"]}


@pytest.mark.parametrize("name", RECIPES)
def test_it_compiles_and_resumes_to_the_same_bits(name, capsys):
    words = [f"experiment={name}", *SHORT, *RECIPES[name], "compile=eager"]
    straight, resumed = train("straight", *words), train(train_until(5, "run", *words, when=SignalAfter), *words)
    assert "eagerly" not in capsys.readouterr().out
    assert last_checkpoint(resumed)["voltrl"]["compilation"]["update"]["graphs"]
    assert differences(learned_state(straight), learned_state(resumed)) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_two_ranks_keep_the_same_weights_and_statistics(name):
    words = [f"experiment={name}", *SHORT, *RECIPES[name], "trainer.devices=2", *callback("Probe")]
    first, second = probes(train("run", *words))
    assert {"lr_factor", "reward_scale.largest"} & first["weights"].keys()
    assert differences(first["weights"], second["weights"]) == []
