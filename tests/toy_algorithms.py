"""The smallest algorithm and data that exercise the core."""

import torch
from tensordict import TensorDict

from voltrl.core import Algorithm, Box, DataModule, Discrete, Optimization, Spec
from voltrl.core.policy import RandomPolicy
from voltrl.system import distributed

from support import quiet_trainer

SPEC = Spec(Box((3,)), Discrete(2))


class FixedData(DataModule):
    """The same eight rows at every update, of which each rank gets its share."""

    spec, only_observes = SPEC, True

    def __init__(self):
        super().__init__(None, batch_size=8, eval_every=7, seed=0)

    def next_batch(self):
        rows = torch.arange(24.0).view(8, 3).sin()
        return TensorDict(
            observation=rows.split(self.rank_batch_size)[distributed.rank()], batch_size=[self.rank_batch_size]
        )


class Regression(Algorithm):
    """Linear heads with an optimiser each. Every loss depends on all the heads."""

    def __init__(self, spec=SPEC, optimizers=1, max_grad_norm=None, fused=False, scheduled=False, poison=None):
        super().__init__(spec)
        torch.manual_seed(0)
        self.heads = torch.nn.ModuleList(torch.nn.Linear(3, 1) for _ in range(optimizers))
        self.steps, self.sizes = [], []

    def training_step(self, batch):
        self.steps.append(self.global_step)
        self.record(step=self.global_step)
        poison = self.hparams.poison if self.global_step == 5 else None
        for index in range(len(self.heads)):
            loss = (sum(head(batch["observation"]) for head in self.heads).float() - 3).square().mean()
            self.optimize(f"head{index}", loss * torch.nan if (poison, index) == ("loss", 1) else loss)
        if poison == "weight":
            self.heads[0].weight.data.fill_(torch.inf)

    def independent_step(self, batch):
        """Another `training_step`, in which no loss depends on an earlier step of the same update."""
        self.sizes.append(len(batch))
        for index, head in enumerate(self.heads):
            self.optimize(f"head{index}", (head(batch["observation"]).float() - 3).square().mean())

    def optimizations(self):
        schedule = (lambda done, total: done / total) if self.hparams.scheduled else None
        optimizers = [torch.optim.SGD(head.parameters(), 0.1, fused=self.hparams.fused) for head in self.heads]
        return {f"head{i}": Optimization(sgd, self.hparams.max_grad_norm, schedule) for i, sgd in enumerate(optimizers)}

    def policy(self):
        return RandomPolicy(self.spec)


def fit_and_save_gradients(folder, devices):
    model = Regression(optimizers=2)
    trainer = quiet_trainer(max_steps=3, devices=devices)
    gradients = {}
    model.on_train_batch_end = lambda *_: gradients.update({n: p.grad.clone() for n, p in model.named_parameters()})
    trainer.fit(model, FixedData())
    torch.save(
        {"gradients": gradients, "weights": dict(model.state_dict())}, folder / f"{devices}-{trainer.global_rank}.pt"
    )
