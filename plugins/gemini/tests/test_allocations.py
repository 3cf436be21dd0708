"""On the CPU nothing refuses an allocation, so each has to be foreseen, whatever makes it."""

import pytest
import torch
from torch.testing import assert_close

import zcore
from activation_support import net, peak, peak_from_now, train
from support import prepared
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


# Each makes that many times 16 bytes.
RESULTS = {
    "a mask as an index": lambda count: torch.ones(4).expand(count, 2, 4)[trues(count)],
    "masked_select": lambda count: torch.ones(4).expand(count, 2, 4).masked_select(trues(count)[..., None]),
    "nonzero": lambda count: trues(count).nonzero(),
    "repeat_interleave": lambda count: torch.repeat_interleave(torch.tensor([count, count])),
    "a custom operator": lambda count: repeated(torch.ones(4), count),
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


def with_room_for(size):
    """An engine, and its budget. What a first step imports is no part of a test."""
    engine, model, optimizer = prepared(net(layers=1), placement="auto")
    with engine, torch.enable_grad():
        train(model, optimizer)
    budget = peak_from_now() + size
    return prepared(net(layers=1), placement="auto", host_memory=budget)[0], budget


@pytest.mark.slow
def test_tensors_that_are_all_made_before_any_is_written_count_in_full():
    def rank():
        engine, budget = with_room_for(100 * MB)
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
            engine, budget = with_room_for(100 * MB)
            with engine:
                assert_close(outer(small), expected)
                with pytest.raises(zcore.ZcoreError, match="the next tensor 400MB"):
                    outer(torch.ones(10_000))
        assert peak() <= budget

    spawn(rank, 1)
