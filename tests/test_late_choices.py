"""What a front end decides after the launch: the precision, and which engine gets a model, if any does."""

import pytest
import torch
from torch.testing import assert_close

import zcore
from support import sgd, stack, train
from zcore_zoo import spawn

INPUT = torch.linspace(-1, 1, 16).view(2, 8)


def test_a_preferred_precision_holds_for_further_models_unless_one_is_stated():
    def rank():
        engine, stated = zcore.launch(), zcore.launch(precision="fp32")
        first, _ = engine.prepare(stack())
        for each in (engine, stated):
            each.prefer_precision("bf16-mixed")
        models = first, engine.prepare(stack())[0], stated.prepare(stack())[0]
        assert [model(INPUT).dtype for model in models] == [torch.float32, torch.bfloat16, torch.float32]
        with pytest.raises(zcore.ZcoreError, match="precision='fp8' is not valid"):
            engine.prefer_precision("fp8")

    spawn(rank, 2)


def test_ranks_that_prefer_different_precisions_are_refused():
    def rank(rank):
        (engine := zcore.launch()).prefer_precision(["fp32", "bf16"][rank])
        with pytest.raises(zcore.ZcoreError, match="disagree at prepare, on the precision"):
            engine.prepare(stack())

    spawn(rank, 2)


def test_fp16_mixed_is_autocast_with_a_grad_scaler():
    def rank(rank):
        engine, plain, model = zcore.launch(precision="fp16-mixed"), stack(), stack()
        scaler, reference, optimizer = torch.amp.GradScaler("cpu"), sgd(plain), engine.prepare(model, sgd(model))[1]
        for factor in (1, 1e4, 1):
            for share in range(2):
                with torch.autocast("cpu", torch.float16):
                    loss = plain(INPUT + share).float().square().mean() * factor
                scaler.scale(loss).backward()
            for parameter in plain.parameters():
                parameter.grad /= 2
            scaler.step(reference)
            scaler.update()
            engine.backward(model(INPUT + rank).float().square().mean() * factor)
            optimizer.step()
            reference.zero_grad()
            optimizer.zero_grad()
        assert_close(model.state_dict(), plain.state_dict())
        assert (engine.loss_scale, engine.skipped_steps) == (scaler.get_scale(), 1)

    spawn(rank, 2)


def test_under_autocast_a_frozen_bf16_matrix_gets_no_master():
    def rank():
        engine, plain = zcore.launch(precision="bf16-mixed"), stack().bfloat16().float()
        model, _ = engine.prepare(stack().bfloat16().requires_grad_(False))
        with torch.autocast("cpu"):
            expected = plain(INPUT)
        assert torch.equal(model(INPUT), expected) and engine.report()["memory"]["host"]["masters"] == 0

    spawn(rank, 2)


@pytest.mark.parametrize("undone_on", [(), (1,), (0, 1)])
def test_any_engine_prepares_a_model_from_init_also_where_that_was_undone(undone_on):
    def rank(rank):
        with (first := zcore.launch()).init():
            model = stack()
        optimizer, plain = sgd(model), stack()
        if rank in undone_on:
            assert first.undo_init(model) and {type(each) for each in model.parameters()} == {torch.nn.Parameter}
            assert_close(model.state_dict(), plain.state_dict())
        (second := zcore.launch(stage=1)).prepare(model, optimizer)
        assert not second.undo_init(model)
        train(model, optimizer, 2)
        train(plain, sgd(plain), 2)
        assert_close(model.state_dict(), plain.state_dict())

    spawn(rank, 2)
