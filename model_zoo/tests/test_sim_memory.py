"""The simulated device: memory."""

import io
import time
from collections.abc import Callable

import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from sim_support import SIM, full, on_sim, unwritten
from zcore import ZcoreError
from zcore_zoo import simdevice


@on_sim()
def test_a_slow_link_holds_up_copies_to_and_from_the_host() -> None:
    with pytest.raises(ZcoreError, match="rate is a positive whole number"):
        simdevice.set_link_rate(0)
    simdevice.set_link_rate(100_000)
    start = time.monotonic()
    assert torch.ones(1000).to(SIM).cpu().sum() == 1000
    assert time.monotonic() - start >= 2 * 4000 / 100_000


@on_sim()
def test_bytes_are_counted_and_capped_exactly() -> None:
    simdevice.set_capacity(1000)
    kept, dropped = torch.empty(100, device=SIM), torch.empty(150, device=SIM)
    assert unwritten(kept)
    with pytest.raises(torch.OutOfMemoryError, match="1 bytes with 1000 of 1000"):
        torch.empty(1, dtype=torch.uint8, device=SIM)
    del dropped
    assert (simdevice.used(), simdevice.peak()) == (400, 1000)
    assert torch.accelerator.get_memory_info() == (600, 1000)
    simdevice.reset_peak()
    assert simdevice.peak() == 400
    simdevice.set_capacity(None)
    torch.empty(1000, device=SIM)
    assert simdevice.peak() == 4400
    with pytest.raises(ZcoreError, match="whole number of bytes"):
        simdevice.set_capacity(-1)


@on_sim()
def test_an_activations_backward_allocates_only_its_result() -> None:
    for activation in (nn.SiLU(), nn.Mish(), nn.GELU()):
        x = torch.ones(1000, device=SIM, requires_grad=True)
        y = activation(x)
        before = simdevice.used()
        simdevice.reset_peak()
        y.backward(y.detach())
        assert simdevice.peak() - before == x.nbytes, activation


@on_sim()
def test_it_is_the_accelerator() -> None:
    assert torch.accelerator.is_available()
    assert torch.accelerator.current_accelerator() == torch.device(SIM)
    torch.accelerator.set_device_index(0)
    assert torch.accelerator.current_device_index() == 0
    with pytest.raises(RuntimeError, match="no device sim:1"):
        torch.accelerator.set_device_index(1)
    torch.accelerator.empty_cache()
    assert torch.ones(4).pin_memory()[2:].is_pinned() and torch.ones(4, pin_memory=True).is_pinned()
    assert not torch.ones(4).is_pinned()
    assert simdevice.peak() == 0


@on_sim()
def test_the_host_may_supply_only_scalars_and_indices() -> None:
    assert (full(1) + torch.tensor(2.0))[torch.tensor([0, 3])].tolist() == [3, 3]
    mistakes = [
        lambda: full(1) + torch.ones(4),
        lambda: torch.dot(full(1), torch.ones(4)),
        lambda: torch.ones(4)[full(1).long()],
        lambda: torch.tensor(1.0).add_(full(1).sum()),
    ]
    for mistake in mistakes:
        with pytest.raises(RuntimeError, match="same device"):
            mistake()


@on_sim()
def test_a_storage_can_be_emptied_and_refilled() -> None:
    tensor = full(1)
    tensor.untyped_storage().resize_(0)
    assert simdevice.used() == 0
    with pytest.raises(RuntimeError, match="storage was freed"):
        tensor.sum()
    tensor.untyped_storage().resize_(16)
    assert unwritten(tensor)
    assert tensor.fill_(2).resize_(6)[:4].tolist() == [2] * 4


@on_sim()
def test_views_write_through_to_their_base() -> None:
    views: list[Callable[[Tensor], Tensor]] = [
        lambda x: torch.view_as_complex(x).conj(),
        lambda x: torch.view_as_complex(x).conj().imag,
        lambda x: torch.view_as_real(torch.view_as_complex(x)[1:]),
        lambda x: x.view(torch.int16)[1],
        lambda x: x.unfold(0, 2, 2)[1],
        lambda x: x.t().diagonal(),
        lambda x: x.reshape(-1).split(3)[1],
        lambda x: x.as_strided((2,), (3,), 1),
        lambda x: x.new_empty(0).set_(x.untyped_storage(), 2, (3,), (1,)),
    ]
    for view in views:
        expected = torch.arange(8.0).reshape(4, 2)
        actual = expected.to(SIM)
        view(expected).add_(1)
        view(actual).add_(1)
        assert_close(actual.cpu(), expected, rtol=0, atol=0)


@on_sim()
def test_a_moved_module_keeps_its_parameters_and_can_be_saved() -> None:
    layer = nn.Linear(2, 2)
    weight, expected = layer.weight, layer.weight.tolist()
    assert layer.to(SIM).weight is weight and weight.device.type == SIM
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    loaded = torch.load(io.BytesIO(file.getvalue()))["weight"]
    assert loaded.device.type == SIM and loaded.tolist() == expected
    assert layer.cpu().weight is weight and weight.is_cpu
