"""An optimizer that trains also saves, whatever objects it holds, and a load runs no code that the file chooses."""

import json
import sys
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from interrupt_support import Reference, backward
from optimizer_support import Collector, Projector
from support import ROOT, prepared
from zcore import ZcoreError
from zcore_zoo import spawn

pytestmark = pytest.mark.filterwarnings("ignore:.* may look across tensors")


def declared(make, update):
    def build(model):
        optimizer = make(model)
        optimizer.zcore_update = update
        return optimizer

    return build


def from_library(module, name, groups=lambda model: model.parameters(), **options):
    def make(model):
        optimizer = getattr(pytest.importorskip(module), name)(groups(model), **options)
        getattr(optimizer, "train", lambda: None)()
        return optimizer

    return make


def with_projection(model):
    matrices, vectors = ([p for p in model.parameters() if p.dim() == count] for count in (2, 1))
    projection = {"rank": 2, "update_proj_gap": 10, "scale": 1.0, "projection_type": "std"}
    return [{"params": matrices, **projection}, {"params": vectors}]


OPTIMIZERS = {
    "own objects": Collector,
    "own objects, per tensor": declared(Collector, "per_tensor"),
    "GaLore": from_library("pytorch_optimizer", "GaLore", with_projection, eps=1e-3),
    "GaLore, per tensor": declared(
        from_library("pytorch_optimizer", "GaLore", with_projection, eps=1e-3), "per_tensor"
    ),
    "Shampoo": from_library("pytorch_optimizer", "ScalableShampoo", start_preconditioning_step=1, matrix_eps=1e-2),
    "Scion": from_library("pytorch_optimizer", "SCION"),
    "schedule-free": from_library("schedulefree", "AdamWScheduleFree", eps=1e-3),
}


def train(model, optimizer, numbers):
    for number in numbers:
        backward(model, number)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_trains_as_in_plain_pytorch_and_resumes_bit_for_bit(name, tmp_path):
    def rank():
        warnings.filterwarnings("error", "engine.save will refuse")
        plain, (engine, model, optimizer) = Reference(2, OPTIMIZERS[name]), prepared(optimizer=OPTIMIZERS[name])
        train(model, optimizer, [0, 1])
        engine.save(tmp_path, model=model, optimizer=optimizer)
        train(model, optimizer, [2, 3])
        assert_close(model.state_dict(), plain.step(0).step(1).step(2).step(3).model.state_dict())
        made, (engine, resumed, optimizer) = Projector.made, prepared(optimizer=OPTIMIZERS[name])
        engine.load(tmp_path, model=resumed, optimizer=optimizer)
        train(resumed, optimizer, [2, 3])
        assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert Projector.made == made

    OPTIMIZERS[name](nn.Linear(1, 1))  # imports its library once for both ranks
    spawn(rank, 2)


@pytest.mark.parametrize("update", ["whole", "per_tensor"])
def test_quantized_state_in_a_wrapper_subclass_resumes_bit_for_bit(update, tmp_path):
    def job():
        torch.manual_seed(0)
        return prepared(nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 8)), declared(make, update))

    def rank():
        torch.compiler.set_stance("force_eager")
        engine, model, optimizer = job()
        train(model, optimizer, [0, 1])
        engine.save(tmp_path, model=model, optimizer=optimizer)
        train(model, optimizer, [2, 3])
        engine, resumed, optimizer = job()
        engine.load(tmp_path, model=resumed, optimizer=optimizer)
        assert type(optimizer.state_dict()["state"][0]["exp_avg"]).__name__ == "OptimState8bit"
        train(resumed, optimizer, [2, 3])
        assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)

    make = from_library("torchao.optim", "AdamW8bit")
    make(nn.Linear(1, 1))
    spawn(rank, 2)


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", ["Lookahead", "OrthoGrad", "TRAC"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_wrapper_of_another_optimizer_resumes_bit_for_bit(name, precision, tmp_path):
    def make(model):
        return wrapper(torch.optim.AdamW(model.parameters(), lr=0.01))

    def rank():
        engine, model, optimizer = prepared(optimizer=make, precision=precision)
        train(model, optimizer, [0, 1])
        engine.save(tmp_path, model=model, optimizer=optimizer)
        train(model, optimizer, range(2, 6))
        engine, resumed, optimizer = prepared(optimizer=make, precision=precision)
        engine.load(tmp_path, model=resumed, optimizer=optimizer)
        train(resumed, optimizer, range(2, 6))
        assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)

    wrapper = getattr(pytest.importorskip("pytorch_optimizer"), name)
    spawn(rank, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GaLore", "GaLore, per tensor", "Shampoo"])
def test_a_state_dict_with_objects_does_not_change_with_training_before_or_after_its_load(name):
    def rank():
        _, model, optimizer = prepared(optimizer=OPTIMIZERS[name])
        train(model, optimizer, [0, 1])
        weights, state, results = model.state_dict(), optimizer.state_dict(), []
        for _ in range(3):
            train(model, optimizer, range(2, 12))
            results.append(model.state_dict())
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)

    OPTIMIZERS[name](nn.Linear(1, 1))
    spawn(rank, 2)


def test_one_rank_gets_the_objects_that_others_own_in_a_state_dict():
    def rank(rank):
        plain, (_, model, optimizer) = Reference(2, Collector), prepared(optimizer=declared(Collector, "per_tensor"))
        train(model, optimizer, [0])
        if rank == 0:
            actual, expected = (each.state_dict()["state"] for each in (optimizer, plain.step(0).optimizer))
            assert_close(*({n: own["projector"].matrix for n, own in state.items()} for state in (actual, expected)))

    spawn(rank, 2)


def test_the_checkpoint_of_format_2_gives_its_objects_back():
    """It is `Collector` after two steps on two ranks."""

    def rank():
        engine, model, optimizer = prepared(optimizer=Collector)
        engine.load(ROOT / "tests/checkpoints/version-2", stack=model, collector=optimizer)
        train(model, optimizer, [2])
        assert_close(model.state_dict(), Reference(2, Collector).step(0).step(1).step(2).model.state_dict())

    spawn(rank, 2)


@pytest.mark.parametrize("name", ["subprocess:Popen", "torch.nn.modules.linear:Linear", "this:Zen", "builtins:eval"])
def test_a_file_cannot_name_a_class_outside_the_optimizers_own_code(name, tmp_path, monkeypatch):
    def rank():
        engine, model, optimizer = prepared(optimizer=Collector)
        train(model, optimizer, [0])
        with monkeypatch.context() as patch:  # so that the file's checksums are right
            patch.setattr("zcore._builtin.checkpoints.tree.name_of_class", lambda cls: name)
            engine.save(tmp_path, model=model, optimizer=optimizer)
        train(model, optimizer, [1])
        with pytest.raises(ZcoreError, match=f"holds a {name}, which is not imported here"):
            engine.load(tmp_path, model=model, optimizer=optimizer)
        assert "this" not in sys.modules
        train(model, optimizer, [2])
        assert_close(model.state_dict(), Reference(1, Collector).step(0).step(1).step(2).model.state_dict())

    spawn(rank, 1)


@pytest.mark.parametrize(("make", "version"), [(Collector, 2), (lambda model: torch.optim.Adam(model.parameters()), 1)])
def test_a_checkpoint_has_the_oldest_format_that_can_hold_it(make, version, tmp_path):
    def rank():
        engine, model, optimizer = prepared(optimizer=make)
        train(model, optimizer, [0])
        engine.save(tmp_path, optimizer=optimizer)

    spawn(rank, 2)
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == version


@pytest.mark.parametrize(("value", "kind"), [(threading.Lock(), "lock"), (lambda: 0, "function")])
@pytest.mark.parametrize("place", ["state", "param_groups"])
def test_what_cannot_be_saved_is_warned_of_at_the_first_step(value, kind, place, tmp_path):
    class Hoarder(torch.optim.SGD):
        def step(self):
            group = self.param_groups[0]
            (self.state[group["params"][0]] if place == "state" else group)["kept"] = value

    def rank():
        engine, model, optimizer = prepared(optimizer=lambda model: Hoarder(model.parameters()))
        with pytest.warns(
            UserWarning, match=f"engine.save will refuse this optimizer: Hoarder/{place}.*kept is a {kind}"
        ):
            train(model, optimizer, [0])
        with pytest.raises(ZcoreError, match=f"kept is a {kind}"):
            engine.save(tmp_path, optimizer=optimizer)

    spawn(rank, 2)


@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed", "bf16"])
def test_schedule_frees_wrapper_swaps_bytes_rightly_or_is_refused_by_name(precision):
    def make(model):
        optimizer = wrapper(torch.optim.SGD(model.parameters(), lr=0.1))
        optimizer.train()
        return optimizer

    def rank():
        plain = Reference(2, make, autocast=precision != "fp32")
        _, model, _ = prepared(precision=precision)
        optimizer = make(model)
        try:
            train(model, optimizer, [0, 1])
        except ZcoreError as error:
            assert precision == "bf16" and "pairs the bytes of" in str(error) and "bf16-mixed" in str(error)
            return
        plain.step(0).step(1).optimizer.eval()
        optimizer.eval()
        assert_close(model.state_dict(), plain.model.state_dict())

    wrapper = pytest.importorskip("schedulefree").ScheduleFreeWrapper
    spawn(rank, 2)
