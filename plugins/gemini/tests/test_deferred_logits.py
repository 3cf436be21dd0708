"""Logits that are never made. The budget is smaller than they are, so whatever made them whole would be refused."""

import copy
import gc
import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import zcore
from logits_support import (
    BATCH,
    FITS_ONCE_OR_TWICE,
    LENGTH,
    LOGITS,
    LOSSES,
    TIGHT,
    VOCABULARY,
    Model,
    batch,
    class_weights,
    cross_entropy,
    each_of,
    gradients,
)
from support import prepared, sgd, spawn_on_sim
from zcore_zoo import live_bytes, simdevice, spawn


def scaled_after_the_first(logits, temperature):
    logits[:, 1:] /= temperature
    return logits


HEADS = {
    "by its weight": lambda model, hidden: hidden @ model.head.weight.T,
    "by F.linear": lambda model, hidden: F.linear(hidden, model.head.weight) + model.head.bias,
    "by einsum": lambda model, hidden: torch.einsum("btd,vd->btv", hidden, model.head.weight),
    "with a learned temperature": lambda model, hidden: model.temperature * model.head(hidden),
    "with a slice scaled by it": lambda model, hidden: scaled_after_the_first(model.head(hidden), model.temperature),
    "with the sequence first": lambda model, hidden: model.head(hidden.transpose(0, 1)).transpose(0, 1),
}


def compare(loss, build=Model, budget=TIGHT, device="cpu", tiled=True, **settings):
    reference = build()
    expected = loss(reference(batch()), batch())
    expected.backward()
    expected, wanted = expected.detach(), gradients(reference)
    engine, model, optimizer = prepared(build(), placement="auto", device_memory=budget, **settings)
    with engine:
        actual = loss(model(batch(device=device)), batch(device=device))
        actual.backward()
        assert_close((actual.detach().cpu(), gradients(model)), (expected, wanted))
        optimizer.step()
        assert any("tiled" in ways for ways in engine.report()["activations"].values()) == tiled


@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=pytest.mark.slow)])
def test_what_reduces_over_the_last_dimension_gives_the_plain_loss_and_gradients(device):
    def rank():
        each_of(LOSSES, lambda loss: compare(loss, device=device))

    (spawn_on_sim if device == "sim" else spawn)(rank, 1)


def test_what_follows_from_a_transposed_view_has_the_plain_layout():
    mask = batch()[..., None] > 500
    transposed = mask.transpose(0, 1).contiguous().transpose(0, 1)
    operators = [torch.mul, lambda x, m: m * x, lambda x, m: m.expand_as(x) * x, lambda x, m: x.double()]
    operators += [lambda x, m: x.masked_fill(m, 0), lambda x, m: torch.where(m, x, 0), lambda x, m: x.softmax(-1)]

    def results(model):
        for order, operator in itertools.product(itertools.permutations(range(3)), operators):
            for rows in (mask.permute(order), mask.permute(order).contiguous(), transposed.permute(order)):
                result = operator(model(batch()).detach().permute(order), rows)
                yield result.stride(), result[1, 2, 3].item()

    def rank():
        expected = list(results(Model()))
        _, model, _ = prepared(Model(), placement="auto", device_memory=FITS_ONCE_OR_TWICE)
        assert_close(list(results(model)), expected, rtol=1e-5, atol=1e-6)

    spawn(rank, 1)


def test_a_conjugate_view_of_them_has_its_sign():
    def loss(logits, tokens):
        return torch.view_as_complex(logits.unflatten(-1, (-1, 2))).conj().imag.sigmoid().mean()

    spawn(lambda: compare(loss, budget=FITS_ONCE_OR_TWICE, tiled=False), 1)


def test_a_head_may_be_tied_and_need_not_be_called():
    def rank():
        each_of(HEADS, lambda head: compare(cross_entropy, lambda: Model(head, tied=True)))

    spawn(rank, 1)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 0

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def with_a_hook(logits, tokens):
    later = logits / 2
    logits.register_hook(lambda gradient: gradient * 3)
    return cross_entropy(later, tokens)


def with_a_hook_on_their_node(logits, tokens):
    logits.grad_fn.register_prehook(lambda gradients: (gradients[0] * 3,))
    return cross_entropy(logits / 2, tokens)


def with_their_gradient_edge(logits, tokens):
    edge, loss = torch.autograd.graph.get_gradient_edge(logits), cross_entropy(logits, tokens)
    return loss * torch.autograd.grad(loss, edge, retain_graph=True)[0].norm()


def written_row_by_row(logits, tokens):
    for position in range(LENGTH):
        logits[:, position] *= position / LENGTH
    return cross_entropy(logits, tokens)


def clamped_unseen_by_autograd(logits, tokens):
    logits.data.clamp_(-1, 1)
    return cross_entropy(logits, tokens)


OTHER_USES = {
    "across rows": lambda x, t: x.softmax(1).square().sum() + x.cumsum(-1).mean(),
    "a custom function": lambda x, t: cross_entropy(Doubled.apply(x), t),
    "a hook": with_a_hook,
    "a hook on their node": with_a_hook_on_their_node,
    "their gradient edge": with_their_gradient_edge,
    "a great many writes": written_row_by_row,
    "a write through data": clamped_unseen_by_autograd,
    "under checkpointing": lambda x, t: checkpoint(cross_entropy, x, t, use_reentrant=False),
    "joined": lambda x, t: cross_entropy(torch.cat([x[:2], x[2:]]), t),
}


def test_any_other_use_gets_the_real_tensor():
    def rank():
        each_of(OTHER_USES, lambda loss: compare(loss, budget=FITS_ONCE_OR_TWICE, tiled=False))

    spawn(rank, 1)


def test_a_hook_on_their_node_that_comes_after_the_tiles_is_a_named_error():
    def rank():
        _, model, _ = prepared(Model(), placement="auto", device_memory=TIGHT)
        for loss in (cross_entropy, LOSSES["gather"]):
            value = loss(logits := model(batch()), batch())
            logits.grad_fn.register_hook(lambda *_: None)
            del logits
            with pytest.raises(zcore.ZcoreError, match="A hook on the grad_fn of logits would not run"):
                value.backward()

    spawn(rank, 1)


def test_a_write_that_autograd_does_not_see_is_not_in_the_gradient():
    def gradient(model):
        with torch.no_grad():
            fixed = model(batch())
        logits = fixed + model.temperature * class_weights(batch())
        with torch.no_grad():
            logits.mul_(2)
        cross_entropy(logits, batch()).backward()
        return gradients(model)

    def rank():
        expected = gradient(Model())
        assert_close(gradient(prepared(Model(), placement="auto", device_memory=FITS_ONCE_OR_TWICE)[1]), expected)

    spawn(rank, 1)


@pytest.mark.slow
def test_a_compiled_loss_gives_the_plain_result():
    def rank():
        loss = torch.compile(cross_entropy, backend="aot_eager")
        expected = cross_entropy(Model()(batch()), batch()).item()
        _, model, _ = prepared(Model(), placement="auto", device_memory=FITS_ONCE_OR_TWICE)
        assert loss(model(batch()), batch()).item() == pytest.approx(expected)

    spawn(rank, 1)


def test_a_use_that_needs_them_whole_is_refused_with_its_line():
    def rank():
        _, model, _ = prepared(Model(), placement="auto", device_memory=TIGHT)
        with pytest.raises(zcore.ZcoreError, match=r"the next tensor 2.048MB.* from .*test_deferred_logits.py:\d+"):
            model(batch()).cumsum(1)

    spawn(rank, 1)


def test_they_can_be_read_copied_and_saved_as_any_tensor():
    def rank():
        expected = Model()(batch()).detach()
        _, model, _ = prepared(Model(), placement="auto", device_memory=FITS_ONCE_OR_TWICE)

        def saved(logits):
            torch.save(logits, file := io.BytesIO())
            return torch.load(io.BytesIO(file.getvalue()))

        for read in (saved, copy.deepcopy, lambda x: torch.from_numpy(x.numpy()), lambda x: torch.tensor(x.tolist())):
            logits = model(batch()).detach()
            assert type(logits) is not torch.Tensor
            assert_close(read(logits), expected)
        assert repr(model(batch()).detach()[0, 0, :3]) == repr(expected[0, 0, :3])

    spawn(rank, 1)


def test_a_second_derivative_goes_through_the_tiles():
    def penalty(model):
        loss = cross_entropy(model(batch()), batch())
        (first,) = torch.autograd.grad(loss, model.embedding.weight, create_graph=True)
        first.square().sum().mul(1000).backward()
        return gradients(model)

    def rank():
        expected = penalty(Model())
        engine, model, optimizer = prepared(Model(), placement="auto", device_memory=FITS_ONCE_OR_TWICE)
        ballast = torch.empty(4 * LOGITS + 1, dtype=torch.uint8)
        loss = cross_entropy(model(batch()), batch())
        del ballast
        (first,) = torch.autograd.grad(loss, model.embedding.weight, create_graph=True)
        first.square().sum().mul(1000).backward()
        assert_close(gradients(model), expected)
        optimizer.step()
        assert engine.report()["activations"]["head"] == {"tiled": LOGITS}

    spawn(rank, 1)


def test_a_teachers_logits_from_inference_mode_can_be_used_after_it():
    def distil(model):
        with torch.inference_mode():
            taught = model(batch(1))[:, :-1]
        copies = taught.contiguous()[3, 5], taught.bfloat16()[2, 7], taught.reshape(-1, VOCABULARY)[300]
        student = model(batch())[:, :-1].log_softmax(-1)
        F.kl_div(student, taught.log_softmax(-1), reduction="sum", log_target=True).div(500).backward()
        return [each.tolist() for each in copies], gradients(model)

    def rank():
        expected = distil(Model())
        assert_close(distil(prepared(Model(), placement="auto", device_memory=TIGHT)[1]), expected)

    spawn(rank, 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_is_tiled_too_and_the_last_token_is_computed_alone(mode):
    def measures(model):
        with mode():
            logits = model(batch())
            return cross_entropy(logits, batch()), logits.argmax(-1), logits[:, -1].softmax(-1).cumsum(-1)

    def rank():
        expected = measures(Model())
        _, model, _ = prepared(Model(), placement="auto", device_memory=TIGHT)
        for _ in range(3):
            assert_close(measures(model), expected)

    spawn(rank, 1)


def test_after_the_step_they_cost_nothing_and_reading_them_is_a_named_error():
    def rank():
        _, model, optimizer = prepared(Model(), placement="auto", device_memory=TIGHT)
        with torch.no_grad():
            never_read = model(batch())
        logits = model(batch())
        cross_entropy(logits, batch()).backward()
        with pytest.raises(zcore.ZcoreError, match="The output of head has no gradient of its own"):
            logits.retain_grad()
        optimizer.step()
        assert live_bytes() < LOGITS / 4
        for each in (logits, never_read):
            assert each.shape == (BATCH, LENGTH, VOCABULARY)
            with pytest.raises(zcore.ZcoreError, match=r"never made whole.*before optimizer.step"):
                each.argmax(-1)

    gc.collect()
    spawn(rank, 1)


def test_logits_that_fit_after_all_can_be_read_after_the_step():
    def rank():
        expected = Model()(batch()).detach()
        engine, model, optimizer = prepared(Model(), placement="auto", device_memory=FITS_ONCE_OR_TWICE)
        logits = model(batch())
        cross_entropy(logits[:, :-1].contiguous(), batch()[:, 1:]).backward()
        with torch.no_grad():
            never_used = model(batch())
        optimizer.step()
        engine.close()
        assert_close((logits.detach() + 0, never_used + 0), (expected, expected))

    spawn(rank, 1)


def test_a_pass_that_fits_only_because_its_logits_are_never_used_goes_on_fitting():
    def rank():
        expected = Model()(batch())[:, -1].sort(-1).values
        _, model, _ = prepared(Model(), placement="auto", device_memory=TIGHT)
        for _ in range(4):
            with torch.no_grad():
                assert_close(model(batch())[:, -1].sort(-1).values, expected)

    spawn(rank, 1)


def test_a_teacher_that_changes_behind_autograds_back_is_never_read_with_its_new_weights():
    def rank():
        teacher, (_, model, optimizer) = Model(), prepared(Model(), placement="auto", device_memory=TIGHT)
        with torch.no_grad():
            model(batch())
            later = teacher(batch())
        optimizer.step()
        teacher.head.weight.data.mul_(0.5)
        with pytest.raises(zcore.ZcoreError, match="never made whole"):
            later.logsumexp(-1)
        logits = model(batch())
        with torch.no_grad():
            targets, later = teacher(batch()), teacher(batch())
        loss = (logits.log_softmax(-1) * targets.softmax(-1)).sum(-1).mean()
        teacher.head.bias.data = teacher.head.bias.data + 1
        with pytest.raises(zcore.ZcoreError, match="never made whole"):
            later.logsumexp(-1)
        teacher.head.weight.data.mul_(0.5)
        with pytest.raises(zcore.ZcoreError, match="written to between the loss and its backward"):
            loss.backward()

    spawn(rank, 1)


def test_a_teacher_that_moves_before_backward_is_named_in_the_error():
    def rank():
        teacher, (_, model, _) = Model(), prepared(Model(), placement="auto", device_memory=TIGHT)
        logits = model(batch())
        with torch.no_grad():
            targets = teacher(batch()).softmax(-1)
        loss = F.kl_div(logits.log_softmax(-1), targets, reduction="batchmean")
        with torch.no_grad():
            teacher.head.weight.mul_(0.99)
        with pytest.raises(RuntimeError, match="The same holds for a teacher's logits"):
            loss.backward()

    spawn(rank, 1)


def test_a_change_to_what_they_follow_from_does_not_reach_them():
    def head(model, hidden):
        logits = model.head(hidden)
        hidden.zero_()
        return logits

    def rank():
        _, model, _ = prepared(Model(head), placement="auto", device_memory=FITS_ONCE_OR_TWICE)
        with torch.no_grad():
            assert_close(model(batch()) + 0, Model(head)(batch()))

    spawn(rank, 1)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("precision", ["bf16-mixed", "fp32"])
def test_ranks_that_tile_and_ranks_that_do_not_train_together(precision):
    def train(model, optimizer, ranks, device):
        for step in range(3):
            for rank in ranks:
                tokens = batch(10 * step + rank, device)[: (BATCH, 1)[rank], : (LENGTH, 4)[rank]]
                with torch.autocast(device, torch.bfloat16, enabled=precision != "fp32"):
                    loss = cross_entropy(model(tokens), tokens)
                (loss / len(ranks)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return {key: value.cpu() for key, value in model.state_dict().items()}

    def rank(rank):
        reference = Model(tied=True)
        expected = train(reference, sgd(reference), [0, 1], "cpu")
        simdevice.set_capacity(LOGITS // 3)
        _, model, optimizer = prepared(Model(tied=True), placement="auto", precision=precision)
        tolerance = {} if precision == "fp32" else {"atol": 2**-8 * 0.3, "rtol": 0}  # bf16's rounding of three updates
        assert_close(train(model, optimizer, [rank], "sim"), expected, **tolerance)

    spawn_on_sim(rank, 2)
