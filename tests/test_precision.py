"""Mixed precision, beyond the zoo's comparison with a plain mixed-precision reference."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import zcore
from support import prepared, stack
from zcore import ZcoreError
from zcore_zoo import compare, spawn


def one_weight(value=1.0):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, value)
    return model


def plain_sgd(lr):
    return lambda model: torch.optim.SGD(model.parameters(), lr=lr)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_updates_and_gradients_too_small_for_bf16_add_up(stage):
    def rank():
        _, model, optimizer = prepared(one_weight(), plain_sgd(2**-20), precision="bf16", stage=stage)
        for size in (256.0, 1.0, 1.0, 1.0):  # 256 + 1 is 256 in bf16
            model(torch.tensor([size])).backward()
        assert model.weight.grad.item() == 259
        optimizer.step()
        assert (model.weight.dtype, model.weight.item()) == (torch.bfloat16, 1.0)
        assert model.state_dict()["weight"].item() == 1 - 259 * 2**-20

    spawn(rank, 2)


@pytest.mark.parametrize(("reduce_dtype", "mean"), [("fp32", 128.5), ("bf16", 128.0)])
def test_gradients_travel_in_reduce_dtype(reduce_dtype, mean):
    def rank(rank):
        _, model, _ = prepared(one_weight(), reduce_dtype=reduce_dtype)
        model(torch.tensor([256.0 if rank else 1.0])).backward()
        return model.weight.grad.item()

    assert spawn(rank, 2) == [mean, mean]


def test_floating_inputs_are_cast_and_buffers_are_not():
    class Probe(nn.Linear):
        def forward(self, x, options):
            return x.dtype, options["mask"].dtype, options["ids"].dtype, self.table.dtype

    def rank():
        model = Probe(2, 2)
        model.register_buffer("table", torch.ones(2))
        prepared(model, precision="fp16")
        return model(torch.ones(2), options={"mask": torch.ones(2), "ids": torch.arange(2)})

    assert spawn(rank, 1) == [(torch.float16, torch.float16, torch.int64, torch.float32)]


def test_an_edit_keeps_the_low_bits_of_the_other_elements():
    def rank():
        expected = stack().state_dict()
        _, model, _ = prepared(precision="bf16")
        with torch.no_grad():
            model[0][0].weight[0] = 0
            model[1][0].weight.data = model[1][0].weight.data.index_fill(0, torch.tensor(0), 0)
            model[2][0].weight.add_(2**-20)
        expected["0.0.weight"][0] = expected["1.0.weight"][0] = 0
        expected["2.0.weight"] += 2**-20
        assert_close(model.state_dict(), expected, rtol=0, atol=0)

    spawn(rank, 2)


@pytest.mark.parametrize("stage", [1, 3])
def test_an_overflow_on_one_rank_skips_the_step_on_all_and_says_so(stage, caplog):
    def rank(rank):
        engine, model, optimizer = prepared(one_weight(), plain_sgd(1.0), precision="fp16", stage=stage)
        for size in (0.75 + rank, 0.75 + rank, 0.25):  # 65536 overflows; then 32768 * 1.75 fits
            engine.backward(model(torch.tensor([size])).float().sum())
            engine.clip_grad_norm_(model, 100)
            optimizer.step()
            optimizer.zero_grad()
        assert (engine.skipped_steps, model.weight.item()) == (1, 1 - 1.25 - 0.25)
        assert ("skipped a step: the gradient of weight" in caplog.text) == (rank == 0)

    spawn(rank, 2)


def added_back(weight, backward):
    saved, weight.grad = weight.grad.clone(), None
    backward()
    weight.grad.add_(saved)


def assigned_back(weight, backward):
    saved, weight.grad = weight.grad.clone(), None
    backward()
    weight.grad = weight.grad + saved


def hidden(weight, backward):
    weight.grad.nan_to_num_().clamp_(-1, 1)


def hidden_between_micro_batches(weight, backward):
    hidden(weight, backward)
    backward()


def hidden_by_an_assignment(weight, backward):
    weight.grad = weight.grad.clamp(-1, 1)
    backward()


def hidden_by_new_data(weight, backward):
    weight.grad.data = weight.grad.data.clamp(-1, 1)
    backward()


def hidden_by_a_copy(weight, backward):
    weight.grad.copy_(weight.grad.nan_to_num(posinf=0))
    backward()


def zeroed_for_good(weight, backward):
    weight.grad.zero_()


def cleared(weight, backward):
    weight.grad.fill_(0)
    backward()


def test_an_overflow_skips_the_step_wherever_it_went_unless_it_was_cleared():
    def outcome(then):
        engine, model, optimizer = prepared(one_weight(), plain_sgd(1.0), precision="fp16")
        with engine:
            engine.backward(model(torch.tensor([2.0])).float().sum())
            then(model.weight, lambda: engine.backward(model(torch.ones(1)).float().sum() / 4))
            optimizer.step()
            return engine.skipped_steps, model.weight.item()

    expected = dict.fromkeys([added_back, assigned_back, hidden, hidden_between_micro_batches], (1, 1))
    expected |= dict.fromkeys([hidden_by_an_assignment, hidden_by_new_data, hidden_by_a_copy], (1, 1))
    expected |= {zeroed_for_good: (0, 1), cleared: (0, 0.75)}
    assert spawn(lambda: list(map(outcome, expected)), 2) == [list(expected.values())] * 2


def test_optimizers_that_take_turns_move_the_scale_once():
    def rank():
        engine = zcore.launch(precision="fp16", loss_scale={"initial": 1024, "window": 3})
        model, scales = engine.prepare(nn.Sequential(one_weight(), one_weight()))[0], []
        optimizers = [plain_sgd(0.0)(each) for each in model]
        for size in (100.0, 1.0, 1.0, 1.0):
            engine.backward(model(torch.ones(1)).float().sum() * size)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            scales.append(engine.loss_scale)
        return scales

    assert spawn(rank, 1) == [[512, 512, 512, 1024]]


@pytest.mark.parametrize("by_torch", [False, True])
def test_an_overflow_reaches_no_other_optimizer_through_a_clip(by_torch):
    def rank():
        engine = zcore.launch(precision="fp16", loss_scale={"initial": 1024})
        model = engine.prepare(nn.ModuleList([one_weight(), one_weight()]))[0]
        engine.backward((model[0](torch.tensor([math.nan])) + model[1](torch.ones(1))).float().sum())
        (nn.utils if by_torch else engine).clip_grad_norm_(model.parameters(), 1.0)
        for each in model:
            plain_sgd(1.0)(each).step()
        return [each.weight.item() for each in model], engine.loss_scale

    assert spawn(rank, 2) == [([1, 1], 512)] * 2


@pytest.mark.parametrize("stage", [1, 2])
def test_a_change_of_the_scale_leaves_the_gradients_so_far_as_they_are(stage, tmp_path):
    def rank(rank):
        engine, model, _ = prepared(one_weight(), stage=stage)
        changes = [
            lambda: engine.prefer_precision("fp16"),
            lambda: setattr(engine, "loss_scale", 4),
            lambda: engine.save(tmp_path / "saved", model=model),
            lambda: setattr(engine, "loss_scale", 64),
            lambda: engine.load(tmp_path / "saved", model=model),
        ]
        for change in changes:
            if rank:  # the other has no batch, and nothing of its own to settle
                engine.backward(model(torch.ones(1)).sum())
            change()
        return model.weight.grad.item(), engine.loss_scale

    assert spawn(rank, 2) == [(5 / 2, 4)] * 2


@pytest.mark.parametrize("order", [1, -1], ids=["clean first", "clean last"])
def test_a_round_in_which_any_optimizer_overflows_halves_the_scale(order):
    def rank():
        engine = zcore.launch(precision="fp16", loss_scale={"initial": 1024, "window": 1})
        model, scales = engine.prepare(nn.ModuleList([one_weight(), one_weight()]))[0], []
        optimizers = [plain_sgd(0.0)(each) for each in model]
        for _ in range(4):
            small, large = (each(torch.ones(1)).float().sum() for each in model)
            engine.backward(small + 100 * large)  # fp16 ends at 65,504
            for optimizer in optimizers[::order]:
                optimizer.step()
                optimizer.zero_grad()
            scales.append(engine.loss_scale)
        return scales

    assert spawn(rank, 1) == [[512, 1024, 512, 1024]]


@pytest.mark.slow
def test_the_scale_doubles_after_2000_clean_steps():
    def rank():
        engine, model, optimizer = prepared(one_weight(), plain_sgd(0.0), precision="fp16", stage=1)
        scaled = []
        model.weight.register_hook(lambda gradient: scaled.append(gradient.item()))
        for _ in range(2001):
            engine.backward(model(torch.ones(1)).float().sum() / 2**10)
            optimizer.step()
            optimizer.zero_grad()
        assert scaled == [2**6] * 2000 + [2**7]

    spawn(rank, 1)


def test_a_scale_that_is_stuck_at_its_minimum_is_an_error():
    def rank(rank):
        engine, model, optimizer = prepared(one_weight(), precision="fp16")
        with pytest.raises(ZcoreError, match=r"gradient of weight is not finite .* minimum loss scale"):
            for _ in range(17):
                engine.backward(model(torch.tensor([float("nan") if rank else 1.0])).sum())
                optimizer.step()
                optimizer.zero_grad()
        assert (engine.skipped_steps, model.weight.item()) == (16, 1.0)

    spawn(rank, 2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("offload", ["none", "host"])
def test_without_loss_scaling_a_nan_shows_as_it_does_in_plain_pytorch(precision, offload):
    def rank(rank):
        adam = lambda model: torch.optim.Adam(model.parameters())  # noqa: E731
        engine, model, optimizer = prepared(one_weight(), adam, precision=precision, offload=offload)
        model(torch.tensor([float("nan") if rank else 1.0])).backward()
        assert engine.clip_grad_norm_(model, 1.0, float("inf")).isnan()
        optimizer.step()
        assert model.weight.isnan().item() and engine.skipped_steps == 0

    spawn(rank, 2)


def test_a_plain_backward_under_fp16_is_an_error():
    def rank():
        _, model, _ = prepared(precision="fp16")
        with pytest.raises(ZcoreError, match=r"engine\.backward"):
            model(torch.ones(8)).sum().backward()

    spawn(rank, 2)


@pytest.mark.parametrize("restore", [lambda p, old: setattr(p, "data", old), lambda p, old: p.copy_(old)])
def test_putting_back_a_low_precision_copy_keeps_the_master(restore):
    """As sharpness-aware minimization does in every step."""

    def rank():
        _, model, optimizer = prepared(one_weight(), plain_sgd(2**-12), precision="bf16")
        for _ in range(8):
            model(torch.ones(1)).backward()
            with torch.no_grad():
                old = model.weight.clone()
                model.weight.add_(0.25)
                restore(model.weight, old)
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()["weight"].item()

    assert spawn(rank, 2) == [1 - 8 * 2**-12] * 2


@pytest.mark.parametrize("average", ["copied before", "copied after", "prepared and frozen"])
def test_a_slow_moving_average_moves(average):
    def rank():
        model = one_weight()
        follower = copy.deepcopy(model).requires_grad_(False)
        engine, model, _ = prepared(model, precision="bf16")
        if average == "copied after":
            follower = copy.deepcopy(model)
        elif average == "prepared and frozen":
            engine.prepare(follower)
        with torch.no_grad():
            model.weight.fill_(2)
            torch._foreach_lerp_([follower.weight], [model.weight], 2**-12)
        return follower.state_dict()["weight"].item()

    assert spawn(rank, 2) == [1 + 2**-12] * 2


def test_gradients_that_the_engine_does_not_own_or_did_not_make_are_not_scaled():
    def rank():
        model, x = one_weight(0.25), torch.tensor([0.125], requires_grad=True)
        model(x.detach()).backward()
        engine, _, _ = prepared(model, precision="fp16")
        engine.backward(model(x).float().sum() / 2)
        return x.grad.item(), model.weight.grad.item(), engine.loss_scale

    assert spawn(rank, 2) == [(0.125, 0.125 + 0.0625, 65536)] * 2


class Lookahead(torch.optim.Optimizer):
    """Like many wrappers it skips Optimizer.__init__, knows parameters by identity, and has its own arguments."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults, self.state = inner, inner.param_groups, inner.defaults, {}
        self.slow = {id(p): p.detach().clone() for p in inner.param_groups[0]["params"]}

    @torch.no_grad()
    def step(self, rate):
        self.inner.step()
        for p in self.param_groups[0]["params"]:
            p.copy_(self.slow[id(p)].lerp_(p, rate))


@pytest.mark.filterwarnings("ignore:Lookahead may look across")
def test_a_wrapper_and_its_inner_optimizer_work_on_the_masters():
    def rank():
        build = lambda model: Lookahead(torch.optim.SGD(model.parameters(), lr=2**-12, momentum=0.5))  # noqa: E731
        _, model, optimizer = prepared(one_weight(), build, precision="bf16")
        model(torch.ones(1)).backward()
        optimizer.step(0.5)
        assert optimizer.inner.state_dict()["state"][0]["momentum_buffer"].item() == 1
        assert (model.weight.dtype, model.state_dict()["weight"].item()) == (torch.bfloat16, 1 - 2**-13)

    spawn(rank, 2)


@pytest.mark.slow
def test_blocks_that_are_compiled_after_prepare_stay_one_graph_under_autocast():
    spawn(lambda: compare("compiled_blocks", precision="bf16-mixed"), 2)
