"""On the CPU nothing refuses an allocation, so each has to be foreseen, whatever makes it."""

import contextlib
import copy
import functools
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import zcore
from activation_support import BUDGET, ROWS, batch, net, peak, peak_from_now, train
from support import prepared
from zcore_gemini._gauge import Gauge
from zcore_zoo import spawn

MB = 10**6


def repeated(x, times):
    @torch.library.custom_op("zcore_tests::repeated", mutates_args=())
    def op(x: torch.Tensor, times: int) -> torch.Tensor:
        return x.repeat(times)

    op.register_fake(lambda x, times: x.new_empty(len(x) * times))
    return op(x, times)


def trues(count):
    """A mask that takes no memory, of which only every other element is true."""
    return torch.tensor([True, False]).expand(count, 2)


def grouped(rows):
    ends = torch.tensor([rows // 2, rows], dtype=torch.int32)
    return functional.grouped_mm(ONES[:rows], torch.ones(2, 4, 4), offs=ends)


def aligned(frames):
    scores = torch.full((2,), -0.7).expand(frames * 4 // 5, 1, 2)  # two labels, with three blanks around them
    return functional.ctc_loss(scores, torch.tensor([[1, 1]]), torch.tensor([4]), torch.tensor([2]))


def gradient_of_margins(rows):
    x, target = ONES[:rows], torch.zeros((), dtype=torch.int64).expand(rows)
    return torch.ops.aten.multi_margin_loss_backward(torch.ones(()), x, target, 1, 1)


ONES = torch.ones(MB // 4, 4)
# Each makes that many times 16 bytes.
RESULTS = {
    "a mask as an index": lambda count: torch.ones(4).expand(count, 2, 4)[trues(count)],
    "masked_select": lambda count: torch.ones(4).expand(count, 2, 4).masked_select(trues(count)[..., None]),
    "nonzero": lambda count: trues(count).nonzero(),
    "repeat_interleave": lambda count: torch.repeat_interleave(torch.tensor([count, count])),
    "a custom operator": lambda count: repeated(torch.ones(4), count),
    "a grouped product in fp32": grouped,
    "CTC's alignments": aligned,
    "a gradient with no meta kernel": gradient_of_margins,
}


def test_results_whose_size_no_shape_tells_are_refused_before_they_are_made():
    def rank():
        expected = {name: make(1000) for name, make in RESULTS.items()}
        engine, _, _ = prepared(net(layers=1), placement="auto", device_memory=2 * MB)
        with engine:
            for name, make in RESULTS.items():
                assert_close(make(1000), expected[name])
                with pytest.raises(zcore.ZcoreError, match="the next tensor 4MB"):
                    make(MB // 4)

    spawn(rank, 1)


def test_sizing_neither_runs_an_operator_twice_nor_counts_meta_tensors():
    def rank():
        @torch.library.custom_op("zcore_tests::noise", mutates_args=())
        def noise(count: int) -> torch.Tensor:
            return torch.rand(count)

        noise.register_fake(lambda count: torch.empty(count))
        torch.manual_seed(0)
        expected = noise(4)
        engine, _, _ = prepared(net(layers=1), placement="auto", host_memory="2GB")
        with engine:
            torch.manual_seed(0)
            assert_close(noise(4), expected)
            assert (torch.empty_like(torch.empty(1000 * MB, device="meta")) + 1).is_meta

    spawn(rank, 1)


def test_a_call_that_torch_refuses_gets_torchs_own_error():
    def rank():
        matrix = torch.ones(4, 4)
        with prepared(net(layers=1), placement="auto", host_memory="2GB")[0]:
            with pytest.raises(RuntimeError, match="must be a matrix"):
                torch.mm(matrix[:, 0], matrix)
            with pytest.raises(NotImplementedError):
                torch.mm(matrix.bfloat16(), matrix.bfloat16(), out_dtype=torch.float32)

    spawn(rank, 1)


def test_asking_what_evicting_would_free_does_not_put_off_the_next_look_at_the_process():
    memory = types.SimpleNamespace(device=torch.device("cpu"), capacities={"device": 1000 * MB})
    memory.has_room = lambda size: size <= 0  # the process is full, though it has no tensors
    gauge = Gauge(memory, types.SimpleNamespace(used=lambda: 0))
    assert not gauge.lacks(-100 * MB)
    assert gauge.lacks(10 * MB)


def with_room_for(size, layers=1, **settings):
    """An engine, its model and its budget. What a first step imports is no part of a test."""
    engine, model, optimizer = prepared(net(layers=1), placement="auto", **settings)
    with engine, torch.enable_grad():
        train(model, optimizer)
    budget = peak_from_now() + size
    return *prepared(net(layers=layers), placement="auto", host_memory=budget, **settings)[:2], budget


@pytest.mark.slow
def test_tensors_that_are_all_made_before_any_is_written_count_in_full():
    def rank():
        engine, _, budget = with_room_for(100 * MB)
        with engine, pytest.raises(zcore.ZcoreError, match=r"host_memory=.* is too small"):
            for each in [torch.empty(40 * MB, dtype=torch.uint8) for _ in range(4)]:
                each.zero_()
        assert peak() <= budget

    spawn(rank, 1)


@pytest.mark.slow
def test_code_that_inductor_compiled_before_the_launch_is_refused_in_time_without_gradients():
    def rank():
        outer = torch.compile(lambda x: (x[:, None] * x).sin(), dynamic=True)
        small = torch.arange(9.0)
        with torch.no_grad():
            expected = outer(small)
            engine, _, budget = with_room_for(100 * MB)
            with engine:
                assert_close(outer(small), expected)
                with pytest.raises(zcore.ZcoreError, match="the next tensor 400MB"):
                    outer(torch.ones(10_000))
        assert peak() <= budget

    spawn(rank, 1)


# Each is given 41 MB, and has too little room for what its kernel makes besides its result.
KERNELS = {
    "convolution": lambda x: functional.conv2d(x, torch.ones(32, 32, 3, 3), padding=1),
    "transposed": lambda x: functional.conv_transpose2d(x, torch.ones(32, 32, 1, 1)),
    "promotion": lambda x: x * torch.ones((), dtype=torch.bool).expand(x.shape).contiguous(),
    "few channels": lambda x: functional.conv2d(x.view(-1, 4, 100, 100)[:128], torch.ones(4, 4, 3, 3)),
    "a division of integers": lambda x: x.view(-1).view(torch.uint8)[: x.numel()] / 255,
    "softmax": lambda x: x.transpose(1, 3).softmax(-1),
    "sum": lambda x: x.view(torch.uint8).sum(),
    "loss": lambda x: functional.binary_cross_entropy_with_logits(x, x),
    "mask": lambda x: x[x > 0],
    "topk": lambda x: x.view(-1).topk(1),
    "median": lambda x: x.view(1, -1).median(1),
    "unique": lambda x: x.unique(),
    "pooling": lambda x: functional.avg_pool2d(x.transpose(2, 3), 1),
    "a repeated factor": lambda x: x.view(1, -1).expand(4, -1) @ x.view(-1, 1),
    "a narrow scatter": lambda x: x.view(-1, 64).view(torch.bfloat16).scatter_add(0, *one_row(128)),
    "all-gather": lambda x: dist.all_gather([torch.empty_like(x)], x),
    "reduce-scatter": lambda x: dist.reduce_scatter_tensor(torch.empty_like(x), x),
}


def one_row(width):
    return torch.zeros((1, 1), dtype=torch.int64).expand(1, width), torch.ones((1, width), dtype=torch.bfloat16)


@pytest.mark.slow
def test_what_kernels_allocate_inside_is_counted_before_they_run():
    def rank():
        engine, _, budget = with_room_for(120 * MB)
        with engine:
            x = torch.ones(32, 32, 100, 100)
            for name, kernel in KERNELS.items():
                with pytest.raises(zcore.ZcoreError, match=r"host_memory=.* is too small"):
                    kernel(x)
                assert peak() <= budget, name
                kernel(x[:2])
            x[x > 0] = 0  # these make nothing inside, and so they fit
            functional.mse_loss(x, x, reduction="none")
            assert peak() <= budget

    spawn(rank, 1)


@pytest.mark.slow
def test_narrow_kernels_stay_in_the_budget_however_this_processor_runs_them():
    def rank():
        engine, _, budget = with_room_for(120 * MB)
        with engine:
            for dtype in (torch.bfloat16, torch.float16):
                left, right = torch.ones((6000, 2), dtype=dtype), torch.ones((2, 6000), dtype=dtype)
                assert (left[:1000] @ right).max() == 2
                for factor in (left, right.T):
                    with contextlib.suppress(torch.OutOfMemoryError):
                        factor @ right  # 72 MB, and twice that besides where it is made in fp32 first
                    assert peak() <= budget
            image = torch.ones((1, 450, 450, 24), dtype=torch.bfloat16).permute(0, 3, 1, 2)
            weight = torch.ones((48, 1, 1, 1), dtype=torch.bfloat16, requires_grad=True)
            output = functional.conv2d(image, weight, stride=2, groups=24)
            with contextlib.suppress(torch.OutOfMemoryError):
                output.backward(output)  # 16 times its 15 MB where each group is padded
            assert peak() <= budget

    spawn(rank, 1)


@pytest.mark.slow
@pytest.mark.needs("zcore-optim-nvme")
def test_activations_make_way_for_a_compiler_that_starts_in_the_middle_of_a_pass(tmp_path):
    def hungry(graph, inputs):
        assert len(b"x" * (50 * MB))
        return graph

    def rank():
        torch.compile(torch.cos, backend="eager")(torch.ones(1))  # which imports
        engine, model, budget = with_room_for(150 * MB, layers=16, offload={"name": "nvme", "dir": str(tmp_path)})
        with engine:
            hidden = model(batch(0, 32 * ROWS))
            torch.compile(lambda x: x.sum(), backend=hungry)(hidden).backward()
        assert peak() <= budget

    spawn(rank, 1)


class Remembering(nn.Module):
    """It keeps a loss of its own for the caller, as a router does."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        self.loss = x.square().mean()
        return self.layer(x).tanh()


@pytest.mark.parametrize("calls", [1, 2])
def test_the_graph_that_modules_keep_of_a_refused_batch_does_not_bar_a_smaller_one(calls):
    def rank():
        def forward(model, rows):
            return functools.reduce(lambda x, stage: stage(x), model, batch(0, rows))

        def build():
            return nn.ModuleList(net(Remembering, 8 // calls) for _ in range(calls))

        reference = build()
        forward(reference, 8 * ROWS).sum().backward()
        _, model, _ = prepared(build(), placement="auto", device_memory=4 * MB)
        with pytest.raises(zcore.ZcoreError, match="too small"):
            forward(model, 20 * ROWS)
        stale = model[0][2].loss
        forward(model, 8 * ROWS).sum().backward()
        assert_close([p.grad.clone() for p in model.parameters()], [p.grad for p in reference.parameters()])
        with pytest.raises(zcore.ZcoreError, match="from before a batch ran out of memory"):
            stale.backward()

    spawn(rank, 1)


def test_a_graph_from_before_a_refusal_is_kept_while_anything_else_can_be_evicted():
    def rank():
        reference = net().double()  # an MLP runs in tiles, and in fp32 the order of these long sums shows
        (reference(batch(0).double()) * reference(batch(1).double())).sum().backward()
        _, model, _ = prepared(net().double(), placement="auto", device_memory=2 * BUDGET)
        first = model(batch(0).double())
        with pytest.raises(zcore.ZcoreError, match="too small"):
            torch.ones(2 * BUDGET)
        (first * model(batch(1).double())).sum().backward()
        assert_close([p.grad.clone() for p in model.parameters()], [p.grad for p in reference.parameters()])

    spawn(rank, 1)


def test_a_copy_of_the_model_is_exported_while_operators_are_watched():
    def rank():
        _, model, _ = prepared(net(layers=1), placement="auto", host_memory="2GB")
        model(batch(0)).sum().backward()
        exported = torch.export.export(copy.deepcopy(model), (batch(1),)).module()
        assert_close(exported(batch(1)), net(layers=1)(batch(1)))

    spawn(rank, 1)
