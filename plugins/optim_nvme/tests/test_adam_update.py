import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from zcore import ZcoreError
from zcore_optim_nvme import _adam, _library
from zcore_optim_nvme._adam import adam_update

RULE = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1, "decoupled": True}
STILL = {**RULE, "lr": 0.0, "weight_decay": 0.0}
HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(params=["native", "torch"])
def implementation(request, monkeypatch):
    """Leaves one implementation, so that the other cannot stand in for it."""
    if request.param == "torch":
        monkeypatch.setattr(_library, "load", lambda: None)
    elif _library.load() is None:
        pytest.skip(_library.describe())
    else:
        monkeypatch.delattr(_adam, "_update_with_torch")


@pytest.fixture(autouse=True)
def seed_and_threads():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def moments(weight):
    return torch.zeros_like(weight), torch.zeros_like(weight)


def follow_torch(weight, grads, low=None, grad_scale=1.0, **options):
    rule = {**RULE, **options}
    expected = weight.clone()
    decoupled = rule.pop("decoupled")
    optimizer = torch.optim.Adam([expected], decoupled_weight_decay=decoupled, **rule)
    exp_avg, exp_avg_sq = moments(weight)
    for step, grad in enumerate(grads, 1):
        before = grad.clone()
        expected.grad = grad.to(weight.dtype) * grad_scale
        optimizer.step()
        adam_update(
            weight, grad, exp_avg, exp_avg_sq, step=step, decoupled=decoupled, grad_scale=grad_scale, low=low, **rule
        )
        assert_same(grad, before)
    assert_close(weight, expected, equal_nan=True)
    assert_close(exp_avg, optimizer.state[expected]["exp_avg"], equal_nan=True)
    assert_close(exp_avg_sq, optimizer.state[expected]["exp_avg_sq"], equal_nan=True)
    if low is not None:
        assert_same(low, weight.to(low.dtype))


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


@pytest.mark.usefixtures("implementation")
class TestBothImplementations:
    @pytest.mark.parametrize("grad_dtype", [torch.float32, *HALVES], ids=str)
    @pytest.mark.parametrize("low_dtype", [None, *HALVES], ids=str)
    def test_every_pair_of_formats_follows_torch(self, grad_dtype, low_dtype):
        low = None if low_dtype is None else torch.empty(1003, dtype=low_dtype)
        follow_torch(torch.randn(1003), (torch.randn(5, 1003) * 300).to(grad_dtype), low, grad_scale=1 / 300)

    @pytest.mark.parametrize(
        "options",
        [
            {"decoupled": False},
            {"decoupled": False, "maximize": True, "grad_scale": 0.3},
            {"maximize": True},
            {"weight_decay": 0.0},
            {"betas": (0.0, 0.0)},
            {"betas": (0.3, 0.5)},
            {"eps": 0.5},
            {"grad_scale": 0.0},
        ],
        ids=str,
    )
    def test_options_follow_torch(self, options):
        follow_torch(torch.randn(1003), torch.randn(5, 1003), **options)

    @pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (17,), (5, 1, 7), (2**21 + 5,)], ids=str)
    def test_any_shape_follows_torch(self, shape):
        follow_torch(torch.randn(shape), torch.randn(2, *shape), torch.empty(shape, dtype=torch.bfloat16))

    def test_channels_last_follows_torch(self):
        weight, *grads = (torch.randn(4, 3, 5, 5).to(memory_format=torch.channels_last) for _ in range(3))
        follow_torch(weight, grads, torch.empty_like(weight, dtype=torch.float16))

    @pytest.mark.parametrize("dtype", HALVES, ids=str)
    def test_a_slice_at_any_offset_leaves_its_neighbours_alone(self, dtype):
        for start, size in itertools.product(range(17), (3, 16, 61)):
            weight, low = torch.full((100,), 7.0), torch.full((100,), 7.0, dtype=dtype)
            inside = slice(start, start + size)
            follow_torch(weight[inside], torch.randn(1, 100).to(dtype)[:, inside], low[inside])
            for tensor in (weight, low):
                assert (tensor[:start] == 7).all() and (tensor[inside.stop :] == 7).all()

    @pytest.mark.parametrize("decoupled", [True, False])
    @pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
    def test_non_finite_gradients_spread_as_in_torch(self, dtype, decoupled):
        grad = torch.tensor([math.nan, 1.0, math.inf, -math.inf, 0.0] * 9, dtype=dtype)
        follow_torch(torch.randn(45), [grad], torch.empty(45, dtype=torch.bfloat16), decoupled=decoupled)

    def test_an_infinite_weight_does_not_reach_the_moments(self):
        follow_torch(torch.full((35,), math.inf), torch.randn(2, 35), weight_decay=0.0, decoupled=False)

    def test_without_bias_correction_the_first_step_is_the_raw_ratio(self):
        weight = torch.zeros(35)
        rule = {**RULE, "betas": (0.5, 0.99)}
        adam_update(weight, torch.full((35,), 3.0), *moments(weight), step=1, bias_correction=False, **rule)
        assert_close(weight, torch.full((35,), -0.01 * 0.5 / math.sqrt(0.01)))

    @pytest.mark.parametrize("dtype", HALVES, ids=str)
    def test_every_16_bit_gradient_is_read_exactly(self, dtype):
        grad = every_value(dtype)
        grad = grad[grad.isfinite()]
        weight = torch.zeros(len(grad))
        exp_avg, exp_avg_sq = moments(weight)
        adam_update(weight, grad, exp_avg, exp_avg_sq, step=1, **{**STILL, "betas": (0.0, 0.0)})
        assert_same(exp_avg, grad.float())

    @pytest.mark.parametrize("dtype", HALVES, ids=str)
    def test_weights_round_as_torch_casts_them(self, dtype):
        # Every leading 20 bits, which include each tie in either format, with the numbers on both sides.
        leading = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12
        values = torch.cat([leading - 1, leading, leading + 1]).view(torch.float32)
        weight, low = values.clone(), torch.empty_like(values, dtype=dtype)
        adam_update(weight, torch.zeros_like(weight), *moments(weight), step=1, low=low, **STILL)
        numbers = ~values.isnan()
        assert torch.equal(low.isnan(), ~numbers)
        assert torch.equal(low.view(torch.int16)[numbers], values.to(dtype).view(torch.int16)[numbers])

    def test_the_result_does_not_depend_on_the_number_of_threads(self):
        start, grad = torch.randn(2, 300_007)
        results = []
        for threads in (1, 3):
            torch.set_num_threads(threads)
            weight, low = start.clone(), torch.empty_like(start, dtype=torch.bfloat16)
            follow_torch(weight, [grad], low)
            results.append(weight)
        assert_same(*results)

    @pytest.mark.parametrize("saved", ["weight", "low"])
    def test_autograd_refuses_a_graph_that_saved_the_old_values(self, saved):
        weight = torch.randn(8, requires_grad=True)
        low = torch.randn(8, dtype=torch.bfloat16, requires_grad=True)
        loss = (weight if saved == "weight" else low).square().sum()
        adam_update(weight, torch.randn(8), *moments(weight), step=1, low=low, **RULE)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, *HALVES], ids=str)
def test_weights_of_other_dtypes_follow_torch(dtype):
    follow_torch(torch.randn(35, dtype=dtype), torch.randn(3, 35, dtype=dtype))


@pytest.mark.parametrize(
    ("weight", "grad", "low"),
    [
        pytest.param(torch.randn(6, 12)[:, ::2], torch.randn(6, 6), None, id="weight with gaps"),
        pytest.param(torch.randn(6, 6), torch.randn(6, 6).t(), None, id="transposed gradient"),
        pytest.param(torch.randn(6, 6).t(), torch.randn(6, 6), None, id="transposed weight"),
        pytest.param(torch.randn(6, 6), torch.randn(6).expand(6, 6), None, id="expanded gradient"),
        pytest.param(torch.randn(1), torch.tensor([2j]).conj().imag, None, id="lazily negated gradient"),
        pytest.param(torch.randn(6, 6), torch.randn(6, 6).double(), None, id="float64 gradient"),
        pytest.param(torch.randn(6, 6), torch.randn(6, 6), torch.empty(6, 6).half().t(), id="transposed copy"),
        pytest.param(torch.randn(6, 6), torch.randn(6, 6), torch.empty(6, 6), id="float32 copy"),
    ],
)
def test_tensors_that_the_kernel_cannot_walk_follow_torch(weight, grad, low):
    follow_torch(weight, [grad, grad], low)


def test_a_tensor_subclass_sees_the_update():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    weight = torch.ones(8).as_subclass(Watched)
    adam_update(weight, torch.ones(8), *moments(torch.ones(8)), step=1, **RULE)
    assert "addcdiv_" in seen
    assert "data_ptr" not in seen


def freed():
    tensor = torch.zeros(8)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"step": 0}, "count from 1"),
        (lambda _: {"betas": (0.9, 1.0)}, "below 1"),
        (lambda _: {"grad": torch.ones(7)}, r"grad has shape \[7\] and weight \[8\]"),
        (lambda _: {"low": torch.ones(4).half()}, "low has shape"),
        (lambda _: {"grad": torch.ones(8).to_sparse()}, "to_dense"),
        (lambda _: {"grad": torch.ones(8, dtype=torch.int32)}, "grad is torch.int32"),
        (lambda _: {"exp_avg": torch.zeros(8).half()}, "exp_avg is torch.float16"),
        (lambda _: {"exp_avg_sq": torch.zeros(8, device="meta")}, "exp_avg_sq is torch.float32 on meta"),
        (lambda _: {"exp_avg": freed()}, "exp_avg has been freed"),
        (lambda given: {"exp_avg_sq": given["exp_avg"]}, "share memory"),
        (lambda given: {"low": given["grad"].view(torch.float16)[8:]}, "share memory"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(change, message):
    weight = torch.ones(8)
    given = {"grad": torch.ones(8), "exp_avg": torch.zeros(8), "exp_avg_sq": torch.zeros(8), "step": 1, **RULE}
    with pytest.raises(ZcoreError, match=message):
        adam_update(weight, **{**given, **change(given)})
    assert_same(weight, torch.ones(8))
