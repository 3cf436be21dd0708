"""The Accelerator on 2 ranks, against Accelerate's own with DDP on the same ranks."""

import copy
import itertools

import accelerate
import pytest
import torch
from accelerate.state import AcceleratorState
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import zcore
from support import stack
from zcore_transformers import Accelerator
from zcore_zoo import spawn

ROWS = torch.randn(22, 8, generator=torch.Generator().manual_seed(1))


def stock(**options):
    AcceleratorState._reset_state(reset_partial_state=True)
    return accelerate.Accelerator(cpu=True, **options)


def ours(settings=None, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    return Accelerator(engine=zcore.launch(**settings or {}), **options)


def job(accelerator, order=((0, 1, 2, 3),)):
    """A model, an optimizer, a loader and a scheduler, prepared in calls with those indices."""
    model = stack()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    parts = [model, optimizer, DataLoader(ROWS, 2), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]
    for call in order:
        prepared = accelerator.prepare(*(parts[index] for index in call))
        for index, each in zip(call, prepared if len(call) > 1 else [prepared], strict=True):
            parts[index] = each
    return parts


def train(accelerator, model, optimizer, loader, scheduler, max_norm=0.05):
    norms = []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            if accelerator.sync_gradients and max_norm:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), max_norm).item())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return norms, accelerator.get_state_dict(model), scheduler.get_last_lr()


@pytest.mark.parametrize("order", [[(0, 1, 2, 3)], [(3, 2, 1, 0)], [(0,), (1,), (2, 3)], [(1,), (3, 2), (0,)]], ids=str)
def test_prepare_in_any_order_accumulates_and_clips_as_accelerate_does(order):
    def rank():
        expected = train(accelerator := stock(gradient_accumulation_steps=4), *job(accelerator))
        accelerator = ours(gradient_accumulation_steps=4)
        model, *rest = job(accelerator, order)
        assert_close(train(accelerator, model, *rest), expected)
        assert accelerator.unwrap_model(model) is model and type(model) is nn.Sequential
        held = accelerator.engine.report()["memory"]["host"]
        assert held["states"] == sum(parameter.nbytes for parameter in stack().parameters())  # two halves
        gathered = torch.cat([accelerator.gather_for_metrics(batch) for batch in rest[1]])
        assert_close(gathered, ROWS)

    spawn(rank, 2)


def test_bf16_is_the_engines_precision_and_gives_accelerates_result():
    def rank():
        expected = train(accelerator := stock(mixed_precision="bf16"), *job(accelerator))
        model, *rest = job(accelerator := ours(mixed_precision="bf16"))
        assert_close(train(accelerator, model, *rest), expected)
        assert accelerator.engine.precision == "bf16-mixed" and model(ROWS).dtype is torch.float32
        twin, before = copy.deepcopy(model), model(ROWS).detach()
        train(accelerator, model, *rest)
        assert_close(twin(ROWS), before, rtol=0, atol=0)

    spawn(rank, 2)


def test_a_precision_in_the_settings_wins():
    def rank():
        expected = train(accelerator := stock(), *job(accelerator))
        accelerator = ours({"precision": "fp32"}, mixed_precision="bf16")
        assert_close(train(accelerator, *job(accelerator)), expected)
        assert accelerator.mixed_precision == "no"

    spawn(rank, 2)


def test_in_fp16_a_skipped_step_does_not_advance_the_schedule():
    def rank():
        accelerator = ours({"loss_scale": {"initial": 2**22}}, mixed_precision="fp16")
        *_, rate = train(accelerator, *job(accelerator))
        skipped = accelerator.engine.skipped_steps
        assert 0 < skipped < 6 and rate == pytest.approx([0.01 * 0.9 ** (2 * (6 - skipped))])

    spawn(rank, 2)


def test_several_models_one_optimizer_and_a_parameter_of_no_model():
    def run(accelerator, share):
        first, second, scale = stack(2), stack(1), nn.Parameter(torch.tensor(2.0))
        parameters = [*first.parameters(), *second.parameters(), scale]
        optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.9)
        if accelerator:
            first, optimizer = accelerator.prepare(first, optimizer)
            second = accelerator.prepare(second)
        for _ in range(3):
            loss = (second(first(share)) * scale).square().mean()
            accelerator.backward(loss) if accelerator else loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return [parameter.detach().clone() for parameter in parameters]

    spawn(lambda rank: assert_close(run(ours(), ROWS[rank::2]), run(None, ROWS)), 2)


def test_save_state_resumes_bit_for_bit_and_makes_no_model_whole(tmp_path):
    def rank():
        naming = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
        model, *rest = job(accelerator := ours(project_config=naming))
        train(accelerator, model, *rest)
        model.register_state_dict_pre_hook(lambda module, prefix, keep_vars: wholes.append(not keep_vars))
        accelerator.save_state()
        assert not any(wholes)
        expected = train(accelerator, model, *rest)
        parts = job(accelerator := ours({"stage": 1}, project_config=naming))
        accelerator.load_state()
        assert_close(train(accelerator, *parts), expected, rtol=0, atol=0)

    wholes = []
    spawn(rank, 2)
    assert not list(tmp_path.glob("checkpoints/checkpoint_0/*.safetensors"))


@pytest.mark.parametrize("hook", ["saves_it", "edits_it"])
def test_hooks_may_save_a_model_themselves_on_the_main_process(hook, tmp_path):
    def saves_it(models, weights, folder):
        if accelerate.PartialState().is_main_process:
            torch.save(dict(weights.pop(0)), tmp_path / "own.pt")

    def edits_it(models, weights, folder):
        weights[1] = {key: value + 1 for key, value in weights[1].items()}

    def load(models, folder):
        models.pop(0).load_state_dict(torch.load(tmp_path / "own.pt"))

    def rank():
        parts, other = job(accelerator := ours()), accelerator.prepare(stack(1))
        accelerator.register_save_state_pre_hook(saves_it if hook == "saves_it" else edits_it)
        train(accelerator, *parts)
        accelerator.save_state(tmp_path / "state")
        expected = train(accelerator, *parts)

        parts, other = job(accelerator := ours()), accelerator.prepare(stack(1).apply(reset))
        if hook == "saves_it":
            accelerator.register_load_state_pre_hook(load)
        accelerator.load_state(tmp_path / "state")
        assert_close(train(accelerator, *parts), expected, rtol=0, atol=0)
        added = hook == "edits_it"
        assert_close(other.state_dict(), {key: value + added for key, value in stack(1).state_dict().items()})

    def reset(module):
        for parameter in module.parameters():
            nn.init.zeros_(parameter)

    spawn(rank, 2)


def test_a_folder_of_accelerates_own_loads_and_an_unfinished_one_does_not(tmp_path):
    def rank():
        parts = job(accelerator := stock())
        train(accelerator, *parts)
        accelerator.save_state(tmp_path / "stock")
        expected = train(accelerator, *parts)
        parts = job(accelerator := ours())
        accelerator.load_state(tmp_path / "stock")
        assert_close(train(accelerator, *parts), expected)

        accelerator.save_model(parts[0], tmp_path / "model")
        accelerator.save_state(tmp_path / "cut")
        assert_close(load_file(tmp_path / "model/model.safetensors"), expected[1])
        accelerator.register_save_state_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            accelerator.save_state(tmp_path / "cut")
        accelerator.wait_for_everyone()
        with pytest.raises(zcore.ZcoreError, match=r"save_state to .*cut did not finish"):
            accelerator.load_state(tmp_path / "cut")

    spawn(rank, 2)


@pytest.mark.parametrize("others", ["train_on", "wait"])
def test_the_main_process_alone_may_save_the_state(others, tmp_path):
    def rank():
        parts = job(accelerator := ours())
        accelerator.save_state(tmp_path)  # which the next one replaces
        train(accelerator, *parts)
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path)
        if others == "wait":
            accelerator.wait_for_everyone()
        expected = train(accelerator, *parts)
        for make in (ours, stock):
            parts = job(accelerator := make())
            accelerator.load_state(tmp_path)
            assert_close(train(accelerator, *parts), expected)

    spawn(rank, 2)


def test_what_the_main_process_does_alone_is_told_from_what_all_do(tmp_path):
    def run(accelerator, folder):
        model, optimizer, loader, _ = job(accelerator)
        norms = []
        for index, batch in enumerate(loader):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                if accelerator.sync_gradients:
                    norms.append(sum(parameter.grad.norm() for parameter in model.parameters()))
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.is_main_process:
                accelerator.save_state(folder / "best")
            if index == 3:
                if accelerator.is_main_process:
                    assert all(parameter.grad is None for parameter in model.parameters())
                accelerator.save_state(folder / "last")
        return norms, accelerator.get_state_dict(model)

    def rank():
        expected = run(stock(gradient_accumulation_steps=2), tmp_path / "stock")
        assert_close(run(ours(gradient_accumulation_steps=2), tmp_path), expected)

    spawn(rank, 2)
    assert (tmp_path / "last/sharded").exists() and (tmp_path / "best/optimizer.bin").exists()


def test_ordinary_files_have_the_loss_scale(tmp_path):
    def rank():
        job(accelerator := ours({"loss_scale": {"initial": 256}}, mixed_precision="fp16"))
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path)
        accelerator.wait_for_everyone()
        job(accelerator := ours(mixed_precision="fp16"))
        accelerator.load_state(tmp_path)
        assert accelerator.engine.loss_scale == 256
        with pytest.raises(zcore.ZcoreError, match="loss_scale=0 must be positive"):
            accelerator.engine.loss_scale = 0

    spawn(rank, 2)


@pytest.mark.parametrize(("stage", "precision"), [(3, "no"), (3, "bf16"), (1, "bf16"), (2, "no")])
def test_the_main_process_alone_may_try_out_a_moving_average(stage, precision):
    """As diffusers' scripts do, while the others start the next epoch."""

    def run(accelerator):
        model, *rest = job(accelerator)
        plain, seen = accelerator.unwrap_model(model), []
        average = [parameter.detach().clone() for parameter in plain.parameters()]
        for _ in range(2):
            seen.append(train(accelerator, model, *rest))
            if accelerator.is_main_process:
                stored = [parameter.detach().clone() for parameter in plain.parameters()]
                copy_to(plain, average)
                with torch.no_grad():
                    seen.append(plain(ROWS))
                copy_to(plain, stored)
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            copy_to(plain, average)
        return seen, plain.state_dict()

    def copy_to(model, values):
        for parameter, value in zip(model.parameters(), values, strict=True):
            parameter.data.copy_(value)

    def train(accelerator, model, optimizer, loader, scheduler):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(batch).square().mean())
            norm = accelerator.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
        return norm

    def rank():
        expected = run(stock(mixed_precision=precision))
        assert_close(run(ours({"stage": stage}, mixed_precision=precision)), expected)

    spawn(rank, 2)


def test_a_frozen_bf16_model_stays_so_and_the_main_process_alone_may_widen_it():
    def run(accelerator):
        torch.manual_seed(0)
        base = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 8)).bfloat16().requires_grad_(False)
        model = nn.Sequential(base, head := nn.Linear(8, 2))
        wrapped, optimizer = accelerator.prepare(model, torch.optim.SGD(head.parameters(), 0.1))
        accelerator.backward(wrapped(torch.arange(4) + accelerator.process_index).square().mean())
        optimizer.step()
        assert {parameter.dtype for parameter in base.parameters()} == {torch.bfloat16}
        if accelerator.is_main_process:
            model.to(torch.float32)
        accelerator.wait_for_everyone()
        return head.state_dict()

    def rank():
        expected = run(stock(mixed_precision="bf16"))
        assert_close(run(ours(mixed_precision="bf16")), expected)

    spawn(rank, 2)


def test_a_recipes_clipping_is_done_for_a_script_that_does_none():
    def rank():
        _, expected, _ = train(accelerator := stock(), *job(accelerator))
        parts = job(accelerator := ours({"recipe": {"gradient_clipping": 0.05}}))
        assert_close(train(accelerator, *parts, max_norm=None)[1], expected)
        with pytest.raises(zcore.ZcoreError, match=r"gradient_clipping=0.05, but the script clips to 1"):
            train(accelerator, *parts, max_norm=1)

    spawn(rank, 2)


def test_what_cannot_be_honoured_is_refused():
    def rank():
        with pytest.raises(zcore.ZcoreError, match="needs the engine"):
            Accelerator()
        with pytest.raises(zcore.ZcoreError, match=r"Accelerator\(fsdp_plugin=...\) does not go"):
            ours(fsdp_plugin=object())
        with pytest.raises(zcore.ZcoreError, match="every rank must step"):
            ours().join_uneven_inputs([], even_batches=False)
        recipes = {"gradient_accumulation_steps": 2, "scheduler": {"type": "WarmupLR"}, "optimizer": {"type": "SGD"}}
        for key, value in recipes.items():
            with pytest.raises(zcore.ZcoreError, match=key):
                job(ours({"recipe": {key: value}}))

    spawn(rank, 2)


def test_no_sync_changes_nothing():
    def run(accelerator):
        model, optimizer, loader, _ = job(accelerator)
        first, second = itertools.islice(loader, 2)
        with accelerator.no_sync(model):
            accelerator.backward(model(first).sum())
        accelerator.backward(model(second).sum())
        accelerator.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
        return accelerator.get_state_dict(model)

    spawn(lambda: assert_close(run(ours()), run(stock())), 2)
