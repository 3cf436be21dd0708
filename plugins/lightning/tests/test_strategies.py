"""Both strategies on 2 ranks, against Lightning's DDP on the same ranks."""

import os
import signal
import sys

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import zcore
from support import python_blocks, run, stack
from zcore_lightning import ZcoreFabricStrategy, ZcoreStrategy
from zcore_lightning._base import require_overridden
from zcore_lightning._checkpoints import load_rest
from zcore_zoo import spawn

ROWS = torch.randn(24, 8, generator=torch.Generator().manual_seed(1))
SIZE = sum(parameter.nbytes for parameter in stack().parameters())


class Regression(lightning.LightningModule):
    def __init__(self, rate=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.layers = None

    def configure_model(self):
        self.layers = self.layers or stack()
        self.was_sharded = type(self.layers[0][0].weight) is not nn.Parameter

    def training_step(self, batch):
        return (self.layers(batch) - batch).square().mean()

    def validation_step(self, batch):
        self.log("error", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Rivals(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.maker, self.judge = False, stack(2), stack(1)

    def training_step(self, batch):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            with self.toggled_optimizer(optimizer):
                self.manual_backward(sign * (self.judge(self.maker(batch)) - self.judge(batch)).mean())
                self.clip_gradients(optimizer, 0.1, "norm" if sign > 0 else "value")
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return torch.optim.Adam(self.maker.parameters(), eps=1e-3), torch.optim.SGD(self.judge.parameters(), 0.1, 0.9)


def trainer(strategy, folder, callbacks=(), **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 3, "devices": 2, "enable_checkpointing": bool(callbacks)} | quiet | options
    return lightning.Trainer(
        accelerator="cpu", strategy=strategy, default_root_dir=folder, callbacks=list(callbacks), **options
    )


def fit(trainer, module, **options):
    validation = DataLoader(ROWS[:8], 2) if isinstance(module, Regression) else None
    trainer.fit(module, DataLoader(ROWS, 2), validation, **options)
    return module.state_dict(), trainer.callback_metrics.get("error")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_it_accumulates_clips_and_validates_as_ddp_does_and_holds_half(precision, tmp_path):
    def rank():
        options = {"precision": precision, "accumulate_grad_batches": 4, "gradient_clip_val": 0.05}
        expected = fit(trainer("ddp", tmp_path, **options), Regression())
        module, strategy = Regression(), ZcoreStrategy(unit_size=0)
        assert_close(fit(trainer(strategy, tmp_path, **options), module), expected)
        assert module.was_sharded and strategy.engine.report()["memory"]["host"]["states"] == SIZE  # two halves
        tester = trainer(ZcoreStrategy(unit_size=0), tmp_path, precision=precision)
        assert tester.validate(module, DataLoader(ROWS[:8], 2))[0]["error"] == pytest.approx(expected[1].item())

    spawn(rank, 2)


@pytest.mark.parametrize("settings", [{"precision": "fp16-mixed"}, {"precision": "fp16"}, {}], ids=str)
def test_low_precisions_keep_fp32_masters_and_stay_near_fp32(settings, tmp_path):
    def rank():
        expected, _ = fit(trainer("ddp", tmp_path, max_epochs=1), Regression())
        strategy = ZcoreStrategy(**settings, loss_scale={"initial": 256})
        weights, _ = fit(trainer(strategy, tmp_path, precision="bf16-true", max_epochs=1), Regression())
        assert strategy.engine.precision == settings.get("precision", "bf16")
        assert_close(weights, expected, rtol=0, atol=0.01)  # one step's worth, of six

    spawn(rank, 2)


def test_several_optimizers(tmp_path):
    def rank():
        expected = fit(trainer("ddp_find_unused_parameters_true", tmp_path), Rivals())
        assert_close(fit(trainer(ZcoreStrategy(), tmp_path), Rivals()), expected)

    spawn(rank, 2)


@pytest.mark.parametrize("sharded", [True, False])
def test_a_killed_run_resumes_from_model_checkpoint(sharded, tmp_path):
    class Killer(lightning.Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step == 14 and trainer.global_rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    def ours(*callbacks):
        saver = ModelCheckpoint(tmp_path, monitor="error", save_top_k=1, save_last=True)
        return trainer(ZcoreStrategy(sharded_checkpoints=sharded), tmp_path, [saver, *callbacks])

    def resume():
        expected = fit(trainer("ddp", tmp_path), Regression())
        assert_close(fit(resumed := ours(), Regression(), ckpt_path="last"), expected)
        best = resumed.validate(dataloaders=DataLoader(ROWS[:8], 2), ckpt_path="best")
        assert best[0]["error"] == pytest.approx(resumed.checkpoint_callback.best_model_score.item())
        if not sharded:
            assert_close(Regression.load_from_checkpoint(tmp_path / "last.ckpt").state_dict(), expected[0])

    with pytest.raises((ChildProcessError, zcore.ZcoreError)):
        spawn(lambda: fit(ours(Killer()), Regression()), 2)
    assert (tmp_path / "last.ckpt").is_dir() is sharded
    spawn(resume, 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["epoch=2-step=18.ckpt", "last.ckpt"]


def test_what_a_hook_puts_in_a_checkpoint_comes_back(tmp_path):
    class Partial(Regression):
        strict_loading = False

        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if "bias" in key}
            checkpoint["mine"] = {3}

        def on_load_checkpoint(self, checkpoint):
            self.mine = checkpoint["mine"]

    def rank():
        trained, _ = fit(first := trainer(ZcoreStrategy(), tmp_path, max_epochs=1), Partial())
        first.save_checkpoint(tmp_path / "a.ckpt")
        module = Partial()
        trainer(ZcoreStrategy(), tmp_path).validate(module, DataLoader(ROWS, 2), ckpt_path=tmp_path / "a.ckpt")
        fresh = stack().state_dict(prefix="layers.")
        assert_close(module.state_dict(), {key: (trained if "bias" in key else fresh)[key] for key in fresh})
        assert module.mine == {3}

    spawn(rank, 2)


@pytest.mark.parametrize("sharded", [True, False])
def test_callbacks_resume_as_under_ddp_and_the_scripts_seed_stands(sharded, tmp_path):
    class Tuned(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = stack(2), stack(1)

        def on_fit_start(self):
            self.first = self.head[0][0].weight.detach().clone(), torch.rand(())

        def training_step(self, batch):
            return (self.head(self.backbone(batch)) - batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.head.parameters(), 0.01, eps=1e-3)

    def run(strategy, path, devices):
        options = {"enable_checkpointing": False, "devices": devices}
        fit(first := trainer(strategy(), tmp_path, [BackboneFinetuning(1)], max_epochs=2, **options), Tuned())
        first.save_checkpoint(path)
        module, resumed = Tuned(), trainer(strategy(), tmp_path, [BackboneFinetuning(1)], **options)
        torch.manual_seed(7)
        return fit(resumed, module, ckpt_path=path), module.first

    def rank():  # one, since DDP does not average the gradients of what is unfrozen later
        expected = run(lambda: "ddp", tmp_path / "stock.ckpt", 1)
        assert_close(run(lambda: ZcoreStrategy(sharded_checkpoints=sharded), tmp_path / "ours.ckpt", 1), expected)

    spawn(rank, 1)


@pytest.mark.parametrize("method", [lambda self: self.biases(), lambda self, **_: self.biases()], ids=["none", "any"])
def test_a_module_whose_state_dict_ignores_keep_vars_is_saved_whole(method, tmp_path):
    class Biases(Regression):
        strict_loading, state_dict = False, method

        def biases(self):
            return {key: value for key, value in super().state_dict().items() if "bias" in key}

    def rank():
        trained, _ = fit(first := trainer(ZcoreStrategy(), tmp_path, max_epochs=1), Biases())
        first.save_checkpoint(tmp_path / "a.ckpt")
        module = Biases()
        trainer(ZcoreStrategy(), tmp_path).validate(module, DataLoader(ROWS, 2), ckpt_path=tmp_path / "a.ckpt")
        assert_close(module.state_dict(), trained)

    spawn(rank, 2)


def test_a_hook_that_would_keep_loaded_weights_out_is_refused(tmp_path):
    class Headless(Regression):
        strict_loading = False

        def on_load_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["layers.0.0.bias"]

    def rank():
        fit(first := trainer(ZcoreStrategy(), tmp_path, max_epochs=1), Regression())
        first.save_checkpoint(tmp_path / "a.ckpt")
        with pytest.raises(zcore.ZcoreError, match=r"on_load_checkpoint has removed layers\.0\.0\.bias"):
            fit(trainer(ZcoreStrategy(), tmp_path), Headless(), ckpt_path=tmp_path / "a.ckpt")

    spawn(rank, 2)


def test_what_cannot_be_honoured_is_refused(tmp_path):
    def rank():
        with pytest.raises(zcore.ZcoreError, match="DoublePrecision does not go"):
            fit(trainer(ZcoreStrategy(), tmp_path, precision="64-true"), Regression())
        with pytest.raises(zcore.ZcoreError, match="gradient_clipping=1, but the Trainer has 0"):
            fit(trainer(ZcoreStrategy(recipe={"gradient_clipping": 1}), tmp_path), Regression())

    spawn(rank, 2)
    with pytest.raises(zcore.ZcoreError, match="no engine until"):
        _ = ZcoreStrategy().engine
    with pytest.raises(zcore.ZcoreError, match=r"object has no setup_environment.* tested with"):
        require_overridden(ZcoreStrategy, object)


def fabric_run(strategy, precision, path=None, together=True, epochs=2):
    fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=2, precision=precision)
    fabric.launch()
    with fabric.init_module():
        model = stack()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    if together:
        model, optimizer = fabric.setup(model, optimizer)
    else:
        model, optimizer = fabric.setup_module(model), fabric.setup_optimizers(optimizer)
    state, loader = {"my model": model, "optimizer": optimizer, "epoch": 0}, DataLoader(ROWS, 2)
    if path is not None and path.exists():
        assert fabric.load(path, state) == {"note": "kept"}
    for _ in range(state["epoch"], epochs):
        for index, batch in enumerate(fabric.setup_dataloaders(loader)):
            with fabric.no_backward_sync(model, enabled=index % 2 == 0):
                fabric.backward((model(batch) - batch).square().mean())
            if index % 2:
                fabric.clip_gradients(model, optimizer, max_norm=0.05)
                optimizer.step()
                optimizer.zero_grad()
    if path is not None:
        fabric.save(path, state | {"epoch": epochs, "note": "kept"})
    return model.state_dict()


@pytest.mark.parametrize(("precision", "together"), [("32-true", True), ("32-true", False), ("bf16-mixed", True)])
def test_fabric_trains_as_ddp_does_and_resumes(precision, together, tmp_path):
    def rank():
        expected = fabric_run("ddp", precision)
        fabric_run(ZcoreFabricStrategy(), precision, tmp_path / "state", together, epochs=1)
        assert_close(fabric_run(ZcoreFabricStrategy(stage=2), precision, tmp_path / "state", together), expected)

    spawn(rank, 2)


def test_fabric_in_fp16_scales_the_loss():
    def rank():
        weights = fabric_run(strategy := ZcoreFabricStrategy(precision="fp16-mixed"), "32-true")
        assert_close(weights, fabric_run("ddp", "32-true"), rtol=0, atol=0.01)
        assert strategy.engine.loss_scale == 2**16

    spawn(rank, 2)


@pytest.mark.slow
@pytest.mark.needs("zcore-shard-bucket")
@pytest.mark.parametrize("block", [0, 1], ids=["trainer", "fabric"])
def test_the_pages_code_runs_with_ranks_that_lightning_starts(block, tmp_path):
    (tmp_path / "train.py").write_text(python_blocks("docs/lightning.md")[block])
    run([sys.executable, "train.py"], cwd=tmp_path)
    assert list(tmp_path.rglob("manifest.json"))


class Preempting(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_step, trainer.global_rank) == (5, 1):
            os.kill(os.getpid(), signal.SIGUSR1)


def test_a_signal_to_one_rank_makes_all_save_and_exit_and_the_run_resumes(tmp_path):
    def rank():
        expected, _ = fit(trainer("ddp", tmp_path), Regression())
        with pytest.raises(SystemExit, match="143"):
            fit(trainer(ZcoreStrategy(), tmp_path, [Preempting()]), Regression())
        resumed = trainer(ZcoreStrategy(), tmp_path, enable_checkpointing=True)
        assert_close(fit(resumed, Regression(), ckpt_path="last")[0], expected)
        assert resumed.ckpt_path == str(tmp_path / "checkpoints/last.ckpt")

    spawn(rank, 2)


def test_a_stop_does_not_overwrite_the_checkpoint_that_last_links_to(tmp_path):
    def rank():
        saver = ModelCheckpoint(tmp_path, "kept", save_last="link", every_n_train_steps=4)
        with pytest.raises(SystemExit, match="143"):
            fit(trainer(strategy := ZcoreStrategy(), tmp_path, [Preempting(), saver]), Regression())
        saved = [load_rest(strategy.engine, tmp_path / name, False)[0] for name in ("kept.ckpt", "last.ckpt")]
        assert [each["global_step"] for each in saved] == [4, 6]

    spawn(rank, 2)
