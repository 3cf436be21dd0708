"""Slots that know what they hold, plugins that wrap them, and copies of a shard in `step.run`."""

import attrs
import pytest
import torch
from torch.testing import assert_close

import zcore
from support import SHARDS, Evicting, guide, prepared, spawn_on_sim, stack, train
from zcore_zoo import compare, spawn


def adamw(model, lr=0.01):
    return torch.optim.AdamW(model.parameters(), lr=lr, eps=1e-3)


def train_with_rounded_moments(steps):
    optimizer = adamw(model := stack())
    for _ in range(steps):
        train(model, optimizer)
        for state in optimizer.state.values():
            state.update({key: state[key].bfloat16().float() for key in ("exp_avg", "exp_avg_sq")})
    return model


@pytest.mark.parametrize(("offload", "tier"), [("none", "host"), ("host", "host"), ("nvme", "disk")])
def test_the_guides_wrapper_keeps_moments_in_bf16_over_any_offload_and_through_a_load(offload, tier, tmp_path):
    def rank():
        engine, model, optimizer = prepared(None, adamw, offload=offload, transforms=guide()["Bf16Moments"]())
        train(model, optimizer, steps=2)
        engine.save(tmp_path / "saved", model=model, optimizer=optimizer)
        assert engine.report()["memory"][tier]["states"] == SHARDS

        engine, model, optimizer = prepared(None, adamw, offload=offload, transforms=guide()["Bf16Moments"]())
        engine.load(tmp_path / "saved", model=model, optimizer=optimizer)
        assert engine.report()["memory"][tier]["states"] == SHARDS
        train(model, optimizer, steps=2)
        assert_close(model.state_dict(), train_with_rounded_moments(4).state_dict())

    spawn(rank, 2)


def test_the_wrapper_leaves_masters_alone_is_budgeted_for_and_follows_an_eviction():
    def rank():
        settings = {"precision": "bf16", "device": "sim", "transforms": guide()["Bf16Moments"]()}
        engine, model, optimizer = prepared(None, adamw, placement=Evicting(), **settings)
        placement = engine.placement
        assert [sum(getattr(unit, kind) for unit in placement.units) for kind in ("masters", "states")] == [SHARDS] * 2
        train(model, optimizer)
        before = optimizer.state_dict()["state"]
        for index in range(len(placement.units)):
            placement.memory.evict(index, "optimizer", "host")
        held = placement.memory.holdings("host")
        assert (held.masters, held.states, sum(tensor.nbytes for tensor in held.placed)) == (SHARDS, SHARDS, 2 * SHARDS)
        assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)
        assert any(not torch.equal(master, master.bfloat16().float()) for master in model.state_dict().values())

    spawn_on_sim(rank, 2)


@attrs.define(eq=False)
class Negated(zcore.Slot):
    inner: zcore.Slot

    def read(self):
        return -self.inner.read()

    def write(self, values):
        self.inner.write(-values)


class OwnSlots(zcore.OffloadStrategy):
    def wrap_slot(self, info, make):
        return Negated(make(info))

    def update(self, step):
        self.seen = {
            type(slot.resolve()) for s in step.shards for slot in s.state.values() if isinstance(slot, zcore.Slot)
        }
        step.run(step.shards)


@pytest.mark.parametrize("way", ["engine.load", "load_state_dict"])
def test_a_load_gives_an_offload_its_own_slots_back(way, tmp_path):
    def rank():
        engine, model, optimizer = prepared(None, adamw, offload=OwnSlots())
        train(model, optimizer)
        if way == "engine.load":
            engine.save(tmp_path / "saved", optimizer=optimizer)
            engine.load(tmp_path / "saved", optimizer=optimizer)
        else:
            optimizer.load_state_dict(optimizer.state_dict())
        train(model, optimizer)
        train(plain := stack(), adamw(plain), steps=2)
        assert_close(model.state_dict(), plain.state_dict())
        return engine.offload.seen == {Negated}

    assert spawn(rank, 2) == [True, True]


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("adafactor", "bf16"),
        ("rolled_back", "fp32"),
        ("state_read_and_edited", "bf16"),
        ("written_in_every_way", "bf16"),
    ],
)
def test_wrappers_stack_and_an_exact_one_changes_no_result(name, precision):
    class Negating(zcore.Transform):
        wrap_slot = OwnSlots.wrap_slot

    spawn(lambda: compare(name, offload=OwnSlots(), transforms=[Negating(), Negating()], precision=precision), 2)


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda info, make: 7, r"transform Faulty returned 7 from wrap_slot\(\)"),
        (lambda info, make: make(attrs.evolve(info, dtype=torch.half)), r"transform Faulty gives \[64\] torch.float16"),
        (lambda info, make: Negated(None), r"transform Faulty failed in its slot's write\(\): AttributeError"),
    ],
)
def test_a_faulty_wrapper_is_named(wrap, message):
    faulty = type("Faulty", (zcore.Transform,), {"wrap_slot": staticmethod(wrap)})()
    with pytest.raises(zcore.ZcoreError, match=message):
        spawn(lambda: train(*prepared(transforms=faulty)[1:]), 1)


def test_a_wrapper_that_chooses_by_key_is_not_undercounted():
    class FirstMomentOnly(guide()["Bf16Moments"]):
        def wrap_slot(self, info, make):
            return None if info.key == "exp_avg_sq" else super().wrap_slot(info, make)

    class Sizes(zcore.Observer):
        def placed(self, units, placements, budget):
            self.states = sum(unit.states for unit in units)

    def rank():
        engine, model, optimizer = prepared(None, adamw, transforms=FirstMomentOnly(), observers=(sizes := Sizes()))
        train(model, optimizer)
        return sizes.states, engine.report()["memory"]["host"]["states"]

    assert spawn(rank, 2) == [(2 * SHARDS, 1.5 * SHARDS)] * 2


def test_a_tier_is_told_what_it_holds_and_its_slots_say_their_size():
    class Tier(guide()["FileTier"]):
        told = set()  # noqa: RUF012

        def new_slot(self, info, values):
            self.told.add((info.kind, info.parameter, info.key, info.numel, info.dtype))
            slot = super().new_slot(info, values)
            slot.nbytes = 1000
            return slot

    class Offload(guide()["FileOffload"]):
        def tiers(self):
            return {"file": Tier()}

    def rank():
        engine, model, optimizer = prepared(torch.nn.Linear(8, 8, False), adamw, offload=Offload(), precision="bf16")
        train(model, optimizer)
        return Tier.told, engine.report()["memory"]["file"]

    for told, sizes in spawn(rank, 2):
        kinds = [("masters", None), ("states", "exp_avg"), ("states", "exp_avg_sq")]
        assert told == {(kind, "weight", key, 32, torch.float32) for kind, key in kinds}
        assert (sizes["masters"], sizes["states"]) == (1000, 2000)


@attrs.define(eq=False)
class Part(zcore.Slot):
    whole: zcore.Slot
    run: slice

    def read(self):
        return self.whole.read()[self.run]

    def write(self, values):
        (whole := self.whole.read())[self.run] = values
        self.whole.write(whole)


def in_pieces(shard):
    for start in range(0, shard.numel, 5):
        run = slice(start, min(start + 5, shard.numel))
        state = {
            key: Part(value, run) if isinstance(value, zcore.Slot) else value for key, value in shard.state.items()
        }
        slots = {name: Part(getattr(shard, name), run) for name in ("weight", "grad")}
        yield attrs.evolve(shard, numel=run.stop - start, state=state, **slots)


def halve_in_place(shard):
    shard.grad_scale = shard.grad_scale / 2
    return [shard]


class Copying(zcore.OffloadStrategy):
    def __init__(self, copies):
        self.copies = copies

    def update(self, step):
        step.run([copy for shard in step.shards for copy in self.copies(shard)])


COPIES = {  # each with the factors of the gradient and of the learning rate that it should amount to
    "whole": (lambda shard: [attrs.evolve(shard)], 1, 1),
    "own_state": (lambda shard: [attrs.evolve(shard, state=dict(shard.state))], 1, 1),
    "pieces": (in_pieces, 1, 1),
    "scaled_copy": (lambda shard: [attrs.evolve(shard, grad_scale=shard.grad_scale / 2)], 0.5, 1),
    "scaled_original": (halve_in_place, 0.5, 1),
    "own_options": (lambda shard: [attrs.evolve(shard, options=shard.options | {"lr": 0.03})], 1, 3),
}


def test_step_run_heeds_each_change_to_a_shard_and_keeps_its_new_state():
    def rank():
        for name, (copies, scale, rate) in COPIES.items():
            _, model, optimizer = prepared(None, adamw, offload=Copying(copies))
            reference = adamw(plain := stack(), 0.01 * rate)
            for parameter in plain.parameters():
                parameter.register_hook(lambda gradient, scale=scale: gradient * scale)
            train(model, optimizer, steps=3)
            train(plain, reference, steps=3)
            results = [[m.state_dict(), o.state_dict()["state"]] for m, o in ((model, optimizer), (plain, reference))]
            assert_close(*results, msg=lambda text, name=name: f"{name}: {text}")
            assert optimizer.param_groups[0]["lr"] == 0.01

    spawn(rank, 2)


def test_pieces_out_of_order_are_refused():
    def rank():
        _, model, optimizer = prepared(None, adamw, offload=Copying(lambda shard: [*in_pieces(shard)][::-1]))
        with pytest.raises(
            zcore.ZcoreError, match=r'0\.0\.weight in pieces, whose new "exp_avg" cannot be put together'
        ):
            train(model, optimizer)

    spawn(rank, 1)
