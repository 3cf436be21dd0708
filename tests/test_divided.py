"""Every function gives plain PyTorch's values and gradients on a divided tensor, however that is cut."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import zcore
from zcore_zoo import spawn

SHAPE = 3, 7, 8


class Axes(zcore.TopologyStrategy):
    def __init__(self, **sizes):
        self.sizes, self.gathers = sizes, []

    def named_axes(self, hosts):
        return [zcore.Axis(name, size, before_gather=self.note) for name, size in self.sizes.items()]

    def note(self, function, tensor):
        self.gathers.append(function)

    def mesh(self, name, parameter):
        return zcore.Mesh([range(self.world.size)])


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.flip(1) ** 3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient.flip(1)


cubed = Cubed.apply  # bound before any launch, as a library does


def fixed(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def classes(*shape, count=8, ignored=False):
    labels = torch.randint(count, shape, generator=torch.Generator().manual_seed(2))
    return labels.masked_fill(torch.arange(shape[-1]) < 4, -100) if ignored else labels


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def written(x, write):
    write(x)
    return x


def gradient_at_a_leaf(x):
    leaf = x.detach().requires_grad_()
    leaf.softmax(1).square().sum().backward()
    return leaf.grad


def attention(x, heads=4, key_heads=4, mask=None, **options):
    query = x.unflatten(2, (heads, -1)).transpose(1, 2)
    key = query.sin()[:, :key_heads]
    return F.scaled_dot_product_attention(query, key, key.cos(), mask, enable_gqa=True, **options)


def eager_attention(x):
    query = x.view(3, 7, 4, 2).transpose(1, 2)
    scores = query @ query.sin().transpose(2, 3) + fixed(3, 1, 7, 7)
    return (scores.softmax(-1) @ query.cos()).transpose(1, 2).reshape(3, 7, -1)


# Each with the dimensions that may be cut without any tensor being made whole.
FUNCTIONS = {
    "arithmetic": ("012", lambda x: (1 - x * fixed(8) + fixed(7, 1)) / (2 + x**2) - 2**x + (-x).exp()),
    "comparisons": ("012", lambda x: torch.where((x > 0) & ~(x == 1), x, 0.5).masked_fill(fixed(3, 7, 8) > 1, 2)),
    "activations": ("012", lambda x: F.silu(F.gelu(x)) + F.relu(x.clone(), inplace=True) + F.softplus(x).tanh()),
    "extremes": ("012", lambda x: torch.max(x, fixed(8)) + x.clamp(-1, 1)),
    "casts": ("012", lambda x: x.to(torch.complex128).real.type_as(x) + fixed(8).float().to(x) + x.new_ones(8)),
    "in place": ("012", lambda x: x.clone().mul_(fixed(7, 8)).add_(x)),
    "filled": ("01", lambda x: assigned(x.new_empty(3, 7, 8), ..., x)),
    "into a whole one": ("", lambda x: fixed(3, 7, 8).add_(x)),
    "out": ("", lambda x: torch.add(x.detach(), 1, out=torch.empty_like(x)) * x),
    "dropout": ("012", lambda x: F.dropout(x, 0.3) + torch.rand(())),
    "dropout, transposed": ("012", lambda x: F.dropout(x.transpose(0, 1), 0.3)),
    "a write to a copy": ("012", lambda x: written(x * 2, lambda y: y[:, :-1].contiguous().zero_())),
    "a write to a reshaped copy": ("012", lambda x: written(x * 2, lambda y: y[:, :-1].reshape(-1, 8).zero_())),
    "a write to a view": ("012", lambda x: written(x * 2, lambda y: y.mT[None].mul_(3))),
    "a write by an operator": ("", lambda x: written(x * 2, lambda y: torch.ops.aten.mul_.Tensor(y, fixed(8)))),
    "a write by a keyword": ("", lambda x: written(x.detach().clone(), lambda y: nn.init.constant_(y, 3)) * x),
    "a collective": ("", lambda x: written(x.detach().clone(), dist.all_reduce) * x),
    "numpy's keywords": ("012", lambda x: x.sum(axis=1, keepdims=True) + fixed(8).float().type_as(other=x)),
    "small integers": ("012", lambda x: x.short().sum(1, dtype=torch.int16)[:, None] * x),
    "a leaf's gradient": ("012", lambda x: gradient_at_a_leaf(x) * x),
    "noise": ("", lambda x: x * torch.randn_like(x) + torch.rand(())),
    "rows": ("01", lambda x: x.reshape(-1, 8).sin().view(3, 7, 2, 4)),
    "flat": ("012", lambda x: x.flatten().cos().view_as(x)),
    "ragged": ("", lambda x: x.reshape(4, 42)),
    "axes": ("012", lambda x: x.permute(2, 0, 1).mT.movedim(0, -1).unsqueeze(1).transpose(0, 3).squeeze()),
    "expand": ("012", lambda x: x[:, None].expand(2, 3, 5, -1, 8) + x.repeat_interleave(2, 1).sum()),
    "repeat": ("01", lambda x: x.repeat(1, 1, 2)),
    "cat": ("01", lambda x: torch.cat([torch.empty(0), -x[..., 4:], fixed(3, 7, 2), x[..., :4]], axis=-1)),
    "stack": ("012", lambda x: torch.stack([x, fixed(3, 7, 8)], 1)),
    "pad": ("02", lambda x: F.pad(x, (0, 0, 1, -1))),
    "shift": ("012", lambda x: x[:, :-1].contiguous() * fixed(6, 1)),
    "difference": ("02", lambda x: x[:, 1:] - x[:, :-1]),
    "tail": ("02", lambda x: x[:, -2:].exp().sum(1)),
    "steps": ("02", lambda x: x[:, ::2] + x[:, -1, None] + x.narrow(1, 2, 4)),
    "mask": ("2", lambda x: x[fixed(3, 7) > 0]),
    "indices": ("2", lambda x: x[torch.arange(3), classes(3, count=7)]),
    "lookup": ("012", lambda x: fixed(2, 5)[(x > 0).long()] * x[..., None] + F.embedding((x > 0).long(), fixed(2, 5))),
    "assignment": ("02", lambda x: assigned(x, (slice(None), 0), x[:, 1] * fixed(8))),
    "masked assignment": ("", lambda x: assigned(x, x > 0, 1.0)),
    "gather": ("012", lambda x: x.gather(-1, classes(3, 7, 2))),
    "scatter": ("01", lambda x: torch.zeros_like(x).scatter_(2, x.topk(2).indices, x.topk(2).values)),
    "index_select": ("02", lambda x: x.index_select(1, classes(4, count=7))),
    "one_hot": ("01", lambda x: F.one_hot(x.argmax(-1), 8) * x),
    "sums": ("012", lambda x: x.sum() + x.mean(1, keepdim=True) + x.sum((0, 2))[:, None] + torch.mean(x, dim=0)),
    "softmax": ("012", lambda x: F.softmax(x, -1) + x.log_softmax(dim=1) + x.logsumexp(2, keepdim=True)),
    "masked softmax": ("012", lambda x: x.masked_fill(torch.arange(8) > 1, -torch.inf).softmax(-1)),
    "argmax": ("012", lambda x: x.round().argmax(-1)[..., None] * x),
    "max": ("01", lambda x: x.max(-1).values + x.amin(2) + x.var(-1) + x.norm(dim=-1) + x.sort().values[..., 1]),
    "scan": ("02", lambda x: x.cumsum(1) + x.roll(1, 1)),
    "chunks": ("01", lambda x: torch.mul(*x.chunk(2, -1)) + x.split([4, 4], dim=2)[1] + x.unbind(2)[3][..., None]),
    "norms": ("01", lambda x: F.layer_norm(x, [8], fixed(8)) + F.rms_norm(x, [8]) + F.normalize(x, dim=-1)),
    "triangle": ("0", lambda x: x.tril()),
    "complex": ("01", lambda x: torch.view_as_real(torch.view_as_complex(x.reshape(3, 7, 4, 2)) * 1j)),
    "linear": ("012", lambda x: F.linear(x, fixed(5, 8), fixed(5))),
    "as a weight": (
        "12",
        lambda x: F.linear(fixed(2, 4, 8), x[0], fixed(7)) + torch.addmm(fixed(7), fixed(4, 8), x[1].T),
    ),
    "as a table": ("12", lambda x: F.embedding(classes(2, 9, count=7), x[0], padding_idx=4)),
    "matmul": ("012", lambda x: (fixed(2, 1, 4, 7) @ x @ fixed(8)).sin() + torch.bmm(x, fixed(3, 8, 4)).sum(1)),
    "square": ("02", lambda x: x @ x.mT),
    "einsum": ("012", lambda x: torch.einsum("b...d,de->eb...", x, fixed(8, 2)) + torch.einsum("bij,bij->i", x, x)),
    "baddbmm": ("012", lambda x: torch.baddbmm(fixed(4), x, fixed(3, 8, 4), beta=2, alpha=0.5)),
    "loss": ("012", lambda x: F.cross_entropy(x.view(-1, 8), classes(3, 7, ignored=True).view(-1))),
    "losses": ("012", lambda x: F.cross_entropy(x.mT, classes(3, 7, ignored=True), reduction="none")),
    "smoothed": ("012", lambda x: F.cross_entropy(x.mT, classes(3, 7), label_smoothing=0.2, reduction="sum")),
    "weighted": ("01", lambda x: F.cross_entropy(x.mT, classes(3, 7, ignored=True), fixed(8).abs())),
    "nll": ("012", lambda x: F.nll_loss(x.mT, classes(3, 7), ignore_index=3)),
    "soft labels": ("", lambda x: F.cross_entropy(x, fixed(3, 7, 8).softmax(1))),
    "attention": ("1", lambda x: attention(x, is_causal=True)),
    "grouped": ("1", lambda x: attention(x, key_heads=2, mask=fixed(7, 7) > -1)),
    "one key head": ("1", lambda x: attention(x, heads=8, key_heads=1, mask=fixed(3, 8, 7, 7))),
    "two heads": ("1", lambda x: attention(x, heads=2, key_heads=2, mask=fixed(2, 7, 7), scale=0.3)),
    "no heads": ("1", lambda x: F.scaled_dot_product_attention(x, x, x, fixed(3, 7, 7))),
    "cross attention": ("1", lambda x: F.scaled_dot_product_attention(x, fixed(3, 5, 8), fixed(3, 5, 2))),
    "eager attention": ("0", eager_attention),
    "convolution": ("", lambda x: F.conv1d(x.mT, fixed(2, 8, 3))),
    "custom function": ("", cubed),
    "checkpoint": ("012", lambda x: checkpoint(lambda x: x.sin().softmax(1), x, use_reentrant=False)),
    "reentrant": ("012", lambda x: checkpoint(lambda x, y: (x.sin().sum(1), x * y), x, 2, use_reentrant=True)[1]),
    "copy": ("", lambda x: copy.deepcopy(x.detach()) * x + torch.tensor(x.tolist(), dtype=x.dtype)),
}


def compare(function, teams, dims):
    """Each rank has a share of the gradient, and their mean is the whole."""
    results = []
    for cuts in ([], list(zip(teams, dims, strict=True))):
        leaf = x = fixed(*SHAPE, seed=0).requires_grad_()
        for team, dim in cuts:
            x = team.divide(x, dim)
        torch.manual_seed(0)
        result = function(x)
        (result * fixed(*result.shape, seed=3)).sum().backward()
        gradient = leaf.grad
        for team, _ in cuts:
            gradient = team.sum(gradient) / len(team.ranks)
        results.append((result, gradient))
    (expected, expected_gradient), (result, gradient) = results
    gathers = list(teams[0].topology.gathers)
    assert result.shape == expected.shape
    torch.testing.assert_close(torch.empty_like(expected).copy_(result), expected)
    torch.testing.assert_close(gradient, expected_gradient)
    return gathers


def launch(**sizes):
    engine = zcore.launch(topology=Axes(**sizes), timeout=30)
    teams = [engine.topology.world.team(name) for name in sizes]
    for team in teams:
        team.topology = engine.topology
    return engine, teams


def sweep(cuts, **sizes):
    engine, teams = launch(**sizes)
    faults = []
    for (name, (free, function)), dims in itertools.product(FUNCTIONS.items(), cuts):
        engine.topology.gathers.clear()
        try:
            gathers = compare(function, teams, dims)
            assert not (gathers and len(dims) == 1 and str(dims[0]) in free), f"it has gathered for {gathers}"
        except Exception as error:
            faults.append(f"{name}, cut in {dims}: {error!r}")
    return faults


def test_every_function_on_three_ranks_with_unequal_pieces():
    assert spawn(lambda: sweep([[0], [1], [2]], first=3), 3)[0] == []


@pytest.mark.slow
def test_every_function_along_two_axes():
    assert spawn(lambda: sweep([[1, 2], [2, 0]], first=2, second=2), 4)[0] == []


LOST_WRITES = [
    lambda y: y[:, 0].zero_(),
    lambda y: y[0][1][2].zero_(),
    lambda y: y.data.view(-1)[5].zero_(),
    lambda y: [y[:, 0], y[:, 1]][0].zero_(),
    lambda y: (y[:, 0], y[0].add_(1)),
]


def test_autograd_grad_and_forward_mode_give_plain_gradients():
    def derivatives(divide):
        weight = fixed(8, 8).requires_grad_()
        hidden = fixed(*SHAPE, seed=0) @ weight
        loss = (divide(hidden) @ weight).softmax(1).square().sum()
        first = torch.autograd.grad(loss, [weight, hidden], create_graph=True)
        with forward_ad.dual_level():
            dual = divide(forward_ad.make_dual(fixed(*SHAPE), fixed(*SHAPE, seed=4)))
            tangent = forward_ad.unpack_dual(dual.cumsum(1).sum(0) + dual.sin().sum()).tangent
        return first, torch.autograd.grad(first[0].square().sum(), weight), tangent

    def rank():
        _, [team] = launch(first=2)
        torch.testing.assert_close(derivatives(lambda x: team.divide(x, 1)), derivatives(lambda x: x))

    spawn(rank, 2)


def test_hooks_that_copy_saved_tensors_see_the_piece_of_a_checkpoints_input():
    def rank():
        _, [team] = launch(first=2)
        shapes = []

        def pack(tensor):
            shapes.append(tensor.shape)
            return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)

        def offloaded(x):
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                return checkpoint(lambda x, scale: (x * scale).softmax(1), x, scale=2, use_reentrant=False)

        compare(offloaded, [team], [2])
        assert [shape for shape in shapes if shape.numel()] == [SHAPE, (3, 7, 4)]

    spawn(rank, 2)


def test_what_cannot_be_as_in_plain_pytorch_is_refused():
    def rank():
        _, [team] = launch(first=2)
        x = team.divide(fixed(*SHAPE).requires_grad_(), 1).sin()
        calls = []
        x.register_hook(lambda gradient: calls.append(None))
        x.sum().backward(retain_graph=True)
        assert len(calls) == 1
        x.register_hook(lambda gradient: gradient * 2)
        for use in (x.retain_grad, lambda: x.sum().backward(), lambda: torch.autograd.grad(x.sum(), x)):
            with pytest.raises(zcore.ZcoreError, match="only a share of its gradient"):
                use()
        for use in (
            lambda leaf: (leaf.grad.zero_(), leaf.grad),
            lambda leaf: team.whole(written(leaf.data, LOST_WRITES[0])),
        ):
            (leaf := x.detach().clone().requires_grad_()).sum().backward()
            with pytest.raises(zcore.ZcoreError, match="plain PyTorch gives a view"):
                use(leaf)
        with pytest.raises(zcore.ZcoreError, match="data_ptr cannot work"):
            x.data_ptr()
        for write, mode in itertools.product(LOST_WRITES, [False, True]):
            with torch.inference_mode(mode), pytest.raises(zcore.ZcoreError, match="plain PyTorch gives a view"):
                written(x.detach().clone(), write).sum()
        with pytest.raises(IndexError):
            F.embedding(torch.tensor([7]), x[0])
        with pytest.raises(RuntimeError, match="must match the size"):
            x + fixed(6, 1)
        assert "divided over ranks" in f"{x}"

    spawn(rank, 2)


def test_attention_drops_different_weights_on_each_rank_and_leaves_their_generators_alike():
    def rank():
        _, [team] = launch(first=2)
        x = team.divide(torch.ones(1, 2, 63, 4), 2)
        result = torch.empty(1, 2, 63, 4).copy_(F.scaled_dot_product_attention(x, x, x, dropout_p=0.5))
        assert not torch.equal(result[0, 0], result[0, 1]) and abs(result.mean() - 1) < 0.05
        return float(torch.rand(()))

    first, second = spawn(rank, 2)
    assert first == second
