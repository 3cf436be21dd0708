"""Both strategies on two groups of two ranks that share a batch, against Lightning's DDP on two ranks."""

import random

import lightning
import numpy
import pytest
import torch
import torchmetrics
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from parallel_support import CONTEXT, TENSOR, language_model
from zcore_lightning import ZcoreFabricStrategy, ZcoreStrategy
from zcore_zoo import spawn

pytestmark = pytest.mark.needs("zcore-context", "zcore-tensor")

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
TOKENS = torch.randint(3, 61, (16, 9), generator=torch.Generator().manual_seed(0))


def masking(samples):
    """It draws from each of the three generators, as masking and augmentation do."""
    batch = torch.stack(samples)
    return batch.masked_fill(torch.rand(batch.shape) < (random.random() + numpy.random.rand()) / 4, 2)


class Language(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.seen = model, torchmetrics.CatMetric()

    def training_step(self, batch):
        self.log("loss", loss := self.model(input_ids=batch, labels=batch).loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("error", self.model(input_ids=batch, labels=batch).loss, sync_dist=True)
        self.log("samples", float(len(batch)), reduce_fx="sum", sync_dist=True)
        self.seen.update(batch[:, 0])

    def predict_step(self, batch):
        return self.model(input_ids=batch, labels=batch).logits

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2, 0.9)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def arrays(tensors):
    return {key: value.detach().numpy() for key, value in tensors.items()}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("topology", "workers"), [(TENSOR, 1), (CONTEXT, 0)], ids=["tensor", "context"])
def test_the_trainer_fits_validates_and_predicts_as_ddp_does(topology, workers, tmp_path):
    def job(strategy, ranks, seed):
        lightning.seed_everything(0, workers=True)
        for seeded in (random.seed, numpy.random.seed, torch.manual_seed):
            seeded(seed)
        options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        options |= {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "num_sanity_val_steps": 0}
        trainer = lightning.Trainer(
            accelerator="cpu", strategy=strategy, devices=ranks, default_root_dir=tmp_path, **options
        )
        module, held_out = Language(model), DataLoader(TOKENS[:6], 2)
        trainer.fit(module, DataLoader(TOKENS, 2, collate_fn=masking, num_workers=workers), held_out)
        figures = arrays(trainer.callback_metrics | {"seen": module.seen.compute()})
        logits = trainer.predict(module, held_out)
        assert all(type(each) is torch.Tensor for each in logits)
        return figures, trainer.global_step, torch.cat(logits).numpy(), arrays(module.state_dict())

    def ours(rank):
        strategy = ZcoreStrategy(topology=topology, recipe={"train_micro_batch_size_per_gpu": 2, "train_batch_size": 8})
        return job(strategy, 4, 100 + rank if rank % 2 else rank // 2)

    model = language_model()
    first, second = spawn(lambda rank: job("ddp", 2, rank), 2)
    assert (first[0]["samples"], first[1]) == (6, 4)
    assert_close(spawn(ours, 4), [first, first, second, second], **CLOSE)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("topology", [CONTEXT, TENSOR | {"plan": {"0": "colwise"}}], ids=["context", "tensor"])
def test_fabric_deals_out_gathers_and_reduces_as_ddp_does(topology):
    data = torch.randn(12, 4, 6)

    def job(strategy, ranks):
        fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=ranks)
        fabric.launch()
        fabric.seed_everything(0)
        model = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.5))
        for batch in fabric.setup_dataloaders(DataLoader(data, 2, shuffle=True, num_workers=1, collate_fn=noisy)):
            own = model(batch)
            everyones = fabric.all_gather(own, sync_grads=True)
            fabric.backward(loss := (own * everyones.square().mean(0)).sum())
            optimizer.step()
            optimizer.zero_grad()
        totals = {kind: fabric.all_reduce(loss.detach().clone(), reduce_op=kind) for kind in ("sum", "mean", "max")}
        votes = [
            fabric.strategy.reduce_boolean_decision(True),
            fabric.strategy.reduce_boolean_decision(fabric.global_rank == 1, all=False),
        ]
        return arrays(model.state_dict() | totals | {"gathered": everyones}), votes

    def noisy(samples):
        return torch.stack(samples) + torch.rand(()) + random.random()

    expected = spawn(lambda: job("ddp", 2), 2)[0]
    assert_close(spawn(lambda: job(ZcoreFabricStrategy(topology=topology), 4), 4), [expected] * 4, **CLOSE)
