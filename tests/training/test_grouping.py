"""A compiled run makes several updates in one of Lightning's batches, and nobody can tell."""

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.loggers import Logger

from voltrl.callbacks import Checkpoints, Evaluation, Progress
from voltrl.training import grouping

from support import quiet_trainer
from toy_algorithms import FixedData, Regression


class Indexed(Regression):
    def training_step(self, batch, index):
        loss = (self.heads[0](batch["observation"]) - torch.randn(())).square().mean()
        self.optimize("head0", loss)
        self.record(index=index)
        self.log("latest", loss)
        return {"loss": loss.detach()}


class Watched(FixedData):
    only_observes = True

    def __init__(self, stop_at=None):
        super().__init__()
        self.seen, self.stop_at = [], stop_at

    def next_batch(self):
        self.trainer.should_stop = self.trainer.global_step + 1 == self.stop_at
        return super().next_batch()

    def after_update(self, outputs):
        trainer = self.trainer
        self.seen.append((trainer.global_step, trainer.current_epoch, trainer.is_last_batch, outputs["loss"].item()))


class Rows(Logger):
    name = version = "rows"

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step):
        self.rows.append((step, metrics))

    def log_hyperparams(self, *_):
        pass


class EachUpdate(LambdaCallback):
    only_observes = True


def fit(*callbacks, stop_at=None):
    """Return all that was seen, and the updates at which Lightning began a batch. An epoch has seven."""
    model, data, logger, firsts = Indexed(scheduled=True), Watched(stop_at), Rows(), []
    model.enable_compile("eager")
    trainer = quiet_trainer(max_steps=17, log_every_n_steps=5, logger=logger, callbacks=list(callbacks))
    trainer.strategy.on_train_batch_start = lambda *_: firsts.append(trainer.global_step)
    trainer.fit(model, data)
    assert model.compilation.update.history.refused is None
    return (data.seen, logger.rows, model.heads[0].weight.tolist()), firsts


@pytest.mark.parametrize(("stop_at", "firsts"), [(None, [1, 6, 8, 11, 15, 16]), (9, [1, 6, 8])])
def test_groups_end_at_rows_and_epochs_and_change_nothing(monkeypatch, stop_at, firsts):
    monkeypatch.setattr(grouping, "GROUP_SECONDS", 1000)
    expected, single = fit(EachUpdate(on_train_batch_end=lambda *_: None), stop_at=stop_at)
    assert single == list(range(1, (stop_at or 17) + 1))
    assert fit(stop_at=stop_at) == (expected, firsts)


def test_a_slow_update_is_a_group_of_its_own_so_that_signals_do_not_wait(monkeypatch):
    monkeypatch.setattr(grouping, "GROUP_SECONDS", 0)
    assert fit()[1] == list(range(1, 18))


def test_the_default_callbacks_allow_groups():
    model, trainer = Indexed(), quiet_trainer(max_steps=1)
    trainer.fit(model, FixedData())
    trainer.callbacks += [Checkpoints(), Evaluation(), Progress()]
    assert grouping.can_group(trainer)
