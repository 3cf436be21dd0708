"""Adam's moments in bf16 and in 8 bits."""

import json

import pytest
import torch
from torch.testing import assert_close

import zcore
from support import ROOT, Evicting, prepared, sgd, spawn_on_strict_sim, stack, train
from zcore_optim_nvme import _library, _small_state
from zcore_optim_nvme._adam import Rule, update_small
from zcore_optim_nvme._small_state import _AVERAGES, _SQUARES, decode, encode
from zcore_zoo import conformance, spawn

FORMS = {"bf16": [torch.bfloat16] * 2, "8bit": [_AVERAGES, _SQUARES]}
ERRORS = {"fp32": 1e-4, "bf16": 0.005, "8bit": 0.05}  # of the distance that fp32 Adam moves
SHARES = {"fp32": 1, "bf16": 0.5, "8bit": 260 / 1024}
WIDTH = 45  # so that no shard is whole blocks

small = pytest.mark.parametrize("state", FORMS)
test_conforms = pytest.mark.sample(3)(conformance("offload", {"name": "host", "state": "8bit"}, models="simple_net"))


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=0.003, **options)


def rule(step):
    return Rule.of(step, 1e-3, (0.9, 0.999), 1e-8, 0.0, True, True, False, 1.0)


def flat(model):
    return torch.cat([tensor.flatten().float() for tensor in model.state_dict().values()])


def error(model, steps, ranks=None, width=WIDTH, layers=3, optimizer=adam):
    start = flat(plain := stack(layers, width))
    train(plain, optimizer(plain), steps, width, ranks)
    return (flat(model) - flat(plain)).norm() / (flat(plain) - start).norm()


def job(state, name="host", width=WIDTH, layers=3, optimizer=adam, overlap=False, **settings):
    offload = {"name": name, "state": state, "overlap": overlap} if name != "none" else name
    return prepared(stack(layers, width), optimizer, offload=offload, **settings)


@small
@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize("numel", [0, 255, 5000])
def test_ten_steps_stay_near_fp32_adams_however_far_the_gradients_spread(state, numel, has_kernel, monkeypatch):
    if not has_kernel:
        monkeypatch.setattr(_library, "load", lambda: None)
    sizes, weight, plain = torch.randn(numel).mul(1.5).exp(), torch.zeros(numel), torch.zeros(numel)
    moments, reference = [encode(form, weight, None) for form in FORMS[state]], torch.optim.Adam([plain], lr=1e-3)
    for step in range(1, 11):
        plain.grad = (torch.randn(numel) + 0.3) * sizes
        reference.step()
        update_small(rule(step), False, [weight, plain.grad, *moments], FORMS[state])
    assert (weight - plain).norm() <= ERRORS[state] * plain.norm()


@small
def test_the_kernel_rounds_as_torchs_code_does_on_any_number_of_threads(state, monkeypatch):
    """With betas of a half, and gradients that have few bits, both have the same numbers to round."""
    grad, results = torch.randint(-255, 256, (100_001,)) * 2.0 ** torch.randint(-20, 0, (100_001,)), []
    exact = Rule.of(3, 1e-3, (0.5, 0.75), 1e-8, 0.0, True, True, False, 1.0)
    for threads in (1, 3):
        monkeypatch.setattr("zcore_optim_nvme._threads.count", lambda threads=threads: threads)
        results.append([encode(form, torch.zeros_like(grad), None) for form in FORMS[state]])
        update_small(exact, True, [torch.zeros_like(grad), grad, *results[-1]], FORMS[state])
    expected = [encode(form, each, 3) for form, each in zip(FORMS[state], (grad / 2, grad**2 / 4), strict=True)]
    assert_close(results, [expected] * 2, rtol=0, atol=0)


@small
def test_moments_decay_though_a_step_changes_them_by_less_than_their_precision(state):
    forms, weight = FORMS[state], torch.zeros(512)
    moments, grad = [encode(form, torch.ones(512), None) for form in forms], torch.zeros(512)
    grad[::256] = 1  # so that no scale changes
    for step in range(1, 1001):
        update_small(rule(step), False, [weight, grad, *moments], forms)
    average, square = (decode(form, data)[grad == 0] for form, data in zip(forms, moments, strict=True))
    assert average.abs().max() < 1e-30
    assert square.mean() == pytest.approx(0.999**1000, rel=0.03)


@pytest.mark.parametrize("form", [torch.bfloat16, _AVERAGES, _SQUARES], ids=["bf16", "averages", "squares"])
def test_decoded_values_are_encoded_unchanged_and_a_nan_is_kept(form):
    values = torch.randn(40, 256) * torch.randn(40, 256).mul(5).exp() * torch.logspace(-30, 5, 40)[:, None]
    values = (values.abs() if form is _SQUARES else values).view(-1)[:-7]
    once = decode(form, encode(form, values, 5))
    assert torch.equal(decode(form, encode(form, once, None)), once)
    values[300] = torch.nan
    assert decode(form, encode(form, values, 5))[300].isnan()


@small
@pytest.mark.parametrize(("name", "overlap"), [("host", False), ("nvme", False), ("nvme", True)])
def test_an_engine_keeps_them_small_and_trains_near_fp32_adam(state, name, overlap):
    def rank():
        engine, model, optimizer = job(state, name, overlap=overlap)
        train(model, optimizer, 10, WIDTH)
        assert 0 < error(model, 10) < ERRORS[state]
        held = engine.report()["memory"]["disk" if name == "nvme" else "host"]["states"]
        assert held == pytest.approx(SHARES[state] * 4 * len(flat(model)), rel=0.02)

    spawn(rank, 2)


def test_a_shard_of_several_pieces_gets_the_same_bits_on_disk_and_moves_a_quarter_of_the_bytes():
    def rank():
        width, ends = 1500, []
        for name in ("host", "nvme"):
            engine, model, optimizer = job("8bit", name, width, layers=1)
            train(model, optimizer, 2, width)
            ends.append([flat(model), optimizer.state_dict()["state"]])
        assert_close(*ends, rtol=0, atol=0)
        before = engine.offload.bytes_read + engine.offload.bytes_written
        train(model, optimizer, 1, width)
        moved = engine.offload.bytes_read + engine.offload.bytes_written - before
        assert moved / (2 * 2 * 4 * len(ends[0][0])) == pytest.approx(SHARES["8bit"], rel=0.01)

    spawn(rank, 1)


@pytest.mark.parametrize("state", ["bf16", "8bit"])
def test_moments_move_to_the_disk_and_back_without_being_decoded(state, monkeypatch):
    def rank():
        offload, placement = {"name": "nvme", "state": state}, Evicting()
        _, model, optimizer = prepared(stack(), adam, offload=offload, placement=placement)
        train(model, optimizer)
        before = optimizer.state_dict()["state"]
        with monkeypatch.context() as patch:
            patch.delattr(_small_state, "decode")
            for tier in ("host", "disk"):
                placement.memory.evict(0, "optimizer", tier)
        assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)

    spawn(rank, 1)


def test_masters_stay_fp32_on_a_device_and_a_budget_counts_the_moments_small():
    class Sizes(zcore.Observer):
        def placed(self, units, placements, budget):
            self.states, self.masters = sum(unit.states for unit in units), sum(unit.masters for unit in units)

    def rank():
        engine, model, optimizer = job("8bit", precision="bf16", observers=[sizes := Sizes()])
        _, exact, exact_optimizer = job("fp32", precision="bf16")
        train(model, optimizer, 10, WIDTH)
        train(exact, exact_optimizer, 10, WIDTH)
        held, moved = engine.report()["memory"]["host"], flat(exact) - flat(stack(3, WIDTH))
        assert (held["states"], held["masters"]) == (sizes.states, sizes.masters)
        assert sizes.states == pytest.approx(2 * SHARES["8bit"] * sizes.masters, rel=0.02)
        assert (flat(model) - flat(exact)).norm() < ERRORS["8bit"] * moved.norm()

    spawn_on_strict_sim(rank, 2)


@pytest.mark.parametrize("name", ["host", "nvme"])
def test_amsgrad_has_small_moments_too_and_other_optimizers_stay_exact(name):
    def amsgrad(model):
        return adam(model, amsgrad=True)

    def rank():
        for make, least, most in ((amsgrad, 1e-3, ERRORS["8bit"]), (sgd, 0, ERRORS["fp32"])):
            _, model, optimizer = job("8bit", name, optimizer=make)
            train(model, optimizer, 10, WIDTH)
            assert least <= error(model, 10, optimizer=make) < most

    spawn(rank, 1)


@small
def test_a_checkpoint_is_small_and_resumes_bit_for_bit_or_in_any_other_way(state, tmp_path):
    def run():
        engine, model, optimizer = job(state, "nvme")
        train(model, optimizer, 3, WIDTH)
        engine.save(tmp_path, model=model, optimizer=optimizer)
        saved = optimizer.state_dict()["state"]
        train(model, optimizer, 3, WIDTH)
        engine, resumed, optimizer = job(state, "nvme")
        engine.load(tmp_path, model=resumed, optimizer=optimizer)
        train(resumed, optimizer, 3, WIDTH)
        assert torch.equal(flat(resumed), flat(model))
        return saved

    def load():
        for other, name in (("fp32", "none"), ("fp32", "host"), ("bf16", "host"), ("8bit", "host")):
            engine, model, optimizer = job(other, name)
            engine.load(tmp_path, model=model, optimizer=optimizer)
            for number, own in optimizer.state_dict()["state"].items():
                for key, expected in saved[number].items():
                    rtol = {"fp32": 0, "bf16": 2**-8, "8bit": 2**-4 + 2**-9}[other]
                    assert_close(own[key], expected, rtol=rtol, atol=rtol * 2**-11 * expected.abs().max().item())

    saved = spawn(run, 2)[0]
    spawn(load, 3)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["version"] == {"bf16": 1, "8bit": 3}[state]
    files = [(tmp_path / file["path"]).read_bytes() for file in manifest["objects"]["optimizer"]["files"]]
    payload = sum(len(data) - 8 - int.from_bytes(data[:8], "little") for data in files)
    assert payload == pytest.approx(SHARES[state] * 8 * len(flat(stack(3, WIDTH))), rel=0.02)


def test_the_checkpoint_of_format_3_goes_on_as_plain_adam_does():
    """It is `job("8bit", width=20, layers=1)` after three steps on two ranks."""

    def rank():
        engine, model, optimizer = job("fp32", "none", width=20, layers=1)
        engine.load(ROOT / "tests/checkpoints/version-3", model=model, optimizer=optimizer)
        train(model, optimizer, 3, 20)
        assert error(model, 6, width=20, layers=1) < ERRORS["8bit"]

    spawn(rank, 2)


def test_a_state_is_read_as_people_write_it_or_refused_by_name():
    make = zcore.installed("offload")["host"]
    assert make(state=" 8-Bit").tolerance == make(state="8bit").tolerance > make(state="bfloat16").tolerance > 0
    assert make().tolerance == 0
    with pytest.raises(zcore.ZcoreError, match=r'state=4 is not valid\. Use "fp32", "bf16" or "8bit"'):
        make(state=4)
