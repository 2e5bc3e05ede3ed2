"""A weight moves while it requires a gradient, and stands still while it does not."""

import pytest
import pytorch_lightning as pl
import torch

from voltrl.training.optimizers import with_frozen_weights

from support import train

SAC = ("experiment=sac", "env.id=toy_envs:Point-v0")
SHORT = ("trainer.max_steps=9", "data.eval_every=3", "callbacks.evaluation=null")


class Switch(pl.Callback):
    """A layer is frozen in the first epoch and the third. So is the temperature, which has an optimiser to itself."""

    def setup(self, trainer, model, stage):
        self.weights = [next(model.actor.parameters()), model.log_temperature]
        for weight in self.weights:
            weight.requires_grad_(False)

    def on_train_epoch_start(self, trainer, model):
        self.before = [weight.requires_grad_(trainer.current_epoch == 1).detach().clone() for weight in self.weights]

    def on_train_epoch_end(self, trainer, model):
        for weight, before in zip(self.weights, self.before, strict=True):
            assert torch.equal(weight, before) == (trainer.current_epoch != 1)
            assert torch.equal(weight, trainer.strategy.broadcast(weight.detach()))


@pytest.mark.parametrize(("backend", "devices"), [("false", 1), ("eager", 1), ("false", 2), ("eager", 2)])
def test_a_layer_is_frozen_and_thawed(backend, devices, capsys):
    switch = f"+callbacks.switch._target_={__name__}.Switch"
    train("run", *SAC, *SHORT, switch, f"compile={backend}", f"trainer.devices={devices}")
    assert "runs eagerly" not in capsys.readouterr().out


def test_a_state_that_left_out_frozen_weights_is_loaded():
    backbone, first, frozen, last = (torch.nn.Parameter(torch.ones(size)) for size in (1, 2, 3, 4))
    saved = torch.optim.SGD([first, last], 0.5, momentum=0.9)
    (first.sum() + 2 * last.sum()).backward()
    saved.step()
    groups = [{"params": [backbone.requires_grad_(False)]}, {"params": [first, frozen.requires_grad_(False), last]}]
    optimizer = torch.optim.SGD(groups, 0.1)
    optimizer.load_state_dict(with_frozen_weights(optimizer, saved.state_dict()))
    momenta = {len(weight): state["momentum_buffer"].tolist() for weight, state in optimizer.state.items()}
    assert momenta == {2: [1, 1], 4: [2, 2, 2, 2]}
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.5]
