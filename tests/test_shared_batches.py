"""Context and tensor parallelism together, with the other topologies, and with the rest of the engine."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import zcore
from activation_support import ways
from parallel_support import CONTEXT, TENSOR, check_parity, language_model, own_loss, sgd, text, train
from support import Evicting, spawn_on_strict_sim
from zcore._runtime.control.subgroups import SubgroupMeetings
from zcore._runtime.exchange.served import ServedPath
from zcore_zoo import compare, spawn

BOTH = [CONTEXT, TENSOR]
ARRANGEMENTS = {"context": CONTEXT, "tensor": TENSOR, "both": BOTH}
HYBRID, EXPERT = {"name": "hybrid", "size": 2}, {"name": "expert", "size": 2}


def on_ranks(count, model, topology, launch=spawn, **options):
    def rank():
        check_parity(model, topology, **options)

    launch(rank, count)


@pytest.mark.slow(keep=3)
@pytest.mark.sample(8)
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "gemma2", "olmo2"])
def test_transformers_models_match_plain_pytorch(family, arrangement):
    on_ranks(4, language_model(family), ARRANGEMENTS[arrangement])


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "topology", [[CONTEXT, EXPERT], ["context", "expert"], BOTH, [TENSOR, EXPERT], [EXPERT, TENSOR]], ids=str
)
def test_experts_compose(topology):
    on_ranks(4, language_model("mixtral"), topology)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("topology", [[HYBRID, TENSOR], [CONTEXT, HYBRID], [HYBRID, *BOTH]], ids=str)
def test_hybrid_sharding_composes(topology):
    on_ranks(4, language_model(), topology)


@pytest.mark.slow(keep=1)
@pytest.mark.sample(4)
@pytest.mark.parametrize(
    "settings",
    [
        {"stage": 1},
        {"stage": 2},
        {"unit_size": 0},
        {"unit_size": "1GB", "sharding": "tensor"},
        {"placement": "host", "offload": "host"},
        {"placement": "auto"},
    ],
    ids=str,
)
def test_other_settings_compose(settings):
    on_ranks(4, language_model("qwen3"), BOTH, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_on_devices_whose_collectives_queue(arrangement):
    on_ranks(4, language_model(), ARRANGEMENTS[arrangement], launch=spawn_on_strict_sim)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks_with_dropout_drop_what_plain_pytorch_does(reentrant):
    model = language_model(attention_dropout=0.3, attn_implementation="eager")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    on_ranks(4, model, BOTH)


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("precision", ["bf16-mixed", "fp16", "bf16"])
def test_low_precision_is_as_close_to_fp32_as_it_is_on_one_rank(precision):
    model, batch = language_model(), text(0, 0)
    own_loss(exact := copy.deepcopy(model), batch).backward()

    def error(topology):
        engine = zcore.launch(topology=topology, precision=precision, loss_scale={"initial": 16})
        engine.backward(own_loss(engine.prepare(model)[0], batch))
        pairs = zip(model.parameters(), exact.parameters(), strict=True)
        return float(sum((ours.grad - theirs.grad).square().sum() for ours, theirs in pairs).sqrt())

    assert 0 < spawn(lambda: error(BOTH), 4)[0] < 2 * spawn(lambda: error("data"), 1)[0]


@pytest.mark.slow(keep=1)
@pytest.mark.sample(3)
@pytest.mark.parametrize("checkpointing", [None, False, True])
@pytest.mark.parametrize("arrangement", ["context", "tensor"])
def test_activations_and_logits_are_fitted_to_a_budget(arrangement, checkpointing):
    """Each rank's share of the logits alone is beyond it."""
    model = language_model(vocab_size=8192, num_hidden_layers=6, intermediate_size=256, initializer_range=0.05)
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    data, budget = functools.partial(text, rows=16, length=64), 8 * 64 * 8192 * 4 * 3 // 4

    def rank():
        engine, *_ = check_parity(
            model, ARRANGEMENTS[arrangement], data, steps=2, placement="auto", device_memory=budget
        )
        return set(ways(engine))

    for done in spawn(rank, 2):
        assert done == ({"tiled", "recomputed"} if checkpointing is None else {"tiled"})


@pytest.mark.slow
def test_a_compiled_block_runs_uncompiled_with_a_warning():
    def rank():
        model, engine = language_model(), zcore.launch(topology=BOTH)
        expected = own_loss(model, text(0, 0))
        engine.prepare(model)[0].model.layers[0].compile()
        with pytest.warns(match="not compiled"):
            own_loss(model, text(0, 0))
        with mock.patch.object(ServedPath, "fetch", side_effect=AssertionError):
            torch.testing.assert_close(own_loss(model, text(0, 0)), expected)

    spawn(rank, 4)


def test_a_topology_may_cut_any_dimension():
    class Cubes(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.third = (torch.nn.Parameter(torch.randn(2, 4, 6) / 3) for _ in range(3))

        def forward(self, x):
            return sum(torch.einsum("ri,jik->rjk", x, each).tanh() for each in (self.first, self.second, self.third))

    class EachItsOwn(zcore.TopologyStrategy):
        def named_axes(self, hosts):
            return [zcore.Axis("cubes", 2)]

        def mesh(self, name, parameter):
            return self.world.team("cubes").mesh(["first", "second", "third"].index(name))

    def loss_of(model, batch):
        return model(batch["input_ids"][:, :4].cos()).square().mean()

    on_ranks(4, Cubes(), EachItsOwn(), loss_of=loss_of)


def test_a_steady_step_has_no_meeting_per_layer_and_nothing_takes_the_served_path():
    def rank(layers):
        engine, model, _ = check_parity(language_model(num_hidden_layers=layers), BOTH)
        with (
            mock.patch.object(SubgroupMeetings, "meet", autospec=True, side_effect=SubgroupMeetings.meet) as meet,
            mock.patch.object(ServedPath, "fetch", side_effect=AssertionError),
            mock.patch.object(ServedPath, "deliver", side_effect=AssertionError),
        ):
            own_loss(model, text(0, engine.data_rank)).backward()
        return meet.call_count

    assert spawn(lambda: rank(4), 4) == [3] * 4  # one for the batch, and one for each axis in backward


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("launch", [spawn, spawn_on_strict_sim])
def test_a_rank_that_lets_its_weights_go_at_other_times_keeps_in_step(launch):
    model = language_model("qwen3")

    def rank(rank):
        placement = Evicting()

        def let_go(module, args, output):
            if rank == 1 and module in own:
                placement.memory.release()

        own = set(model.modules())
        torch.nn.modules.module.register_module_forward_hook(let_go)
        check_parity(model, TENSOR, placement=placement)

    launch(rank, 4)


def test_groups_may_have_different_lengths_and_numbers_of_micro_batches():
    model = language_model()

    def steps(model, optimizer, shares):
        for step in range(3):
            for share in shares:
                for micro in range(1 + (step + share) % 2):
                    (own_loss(model, text(step + 5 * micro, share, 9 + 4 * share)) / len(shares)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    def rank():
        plain, engine = copy.deepcopy(model), zcore.launch(topology=CONTEXT, timeout=30)
        actual = steps(*engine.prepare(model, sgd(model)), [engine.data_rank])
        torch.testing.assert_close(actual, steps(plain, sgd(plain), [0, 1]), rtol=1e-4, atol=1e-4)

    spawn(rank, 4)


def test_an_input_gets_its_whole_gradient_and_outputs_are_whole_to_the_loss():
    model = language_model()

    def run(model):
        embeddings = torch.linspace(-1, 1, 2 * 7 * 32).view(2, 7, 32).sin().requires_grad_()
        output = model(inputs_embeds=embeddings, output_hidden_states=True)
        (output.logits.cumsum(1).square().mean() + output.hidden_states[1][:, -1].sum()).backward()
        with torch.no_grad():
            logits = model(inputs_embeds=embeddings).logits
        assert type(logits) is torch.Tensor  # as they are small
        return embeddings.grad, logits

    def rank():
        expected = run(copy.deepcopy(model))
        torch.testing.assert_close(run(zcore.launch(topology=BOTH).prepare(model)[0]), expected, rtol=1e-4, atol=1e-4)

    spawn(rank, 4)


def test_a_function_transform_around_the_model_runs_it_whole():
    def rank():
        compare("function_transforms", topology={"name": "context", "dim": 0})

    spawn(rank, 2)


def test_ranks_that_were_seeded_apart_take_on_the_first_ones_random_state():
    model = language_model(attention_dropout=0.5, attn_implementation="eager")

    def rank(rank):
        prepared, _ = zcore.launch(topology=TENSOR).prepare(copy.deepcopy(model))
        torch.manual_seed(rank)
        return float(own_loss(prepared, text(0, 0)).detach())

    torch.manual_seed(0)
    expected = float(own_loss(model, text(0, 0)).detach())
    assert spawn(rank, 2) == pytest.approx([expected] * 2)


def test_different_batches_are_refused_and_training_goes_on():
    def rank(rank):
        _, model, plain = check_parity(language_model(), CONTEXT, steps=1)
        with pytest.raises(zcore.ZcoreError, match=r"different batches on ranks 0.*1: the values differ.*data_rank"):
            own_loss(model, text(0, rank))
        with pytest.raises(zcore.ZcoreError, match=r"rank 0 has \[2, 9\].*rank 1 has \[2, 10\]"):
            own_loss(model, text(0, 0, length=9 + rank))
        torch.testing.assert_close(own_loss(model, text(0, 0)), own_loss(plain, text(0, 0)))

    spawn(rank, 2)


@pytest.mark.slow
def test_on_a_device_the_batches_are_compared_without_waiting_for_it_but_before_a_save(tmp_path):
    def rank(rank):
        engine, model, _ = check_parity(language_model(), CONTEXT, steps=1)
        batch = {"input_ids": text(0, rank)["input_ids"].to(engine.device)}
        with pytest.raises(zcore.ZcoreError, match="the values differed 1 forward pass ago"):
            for _ in range(2):
                model(**batch)
                torch.accelerator.synchronize()
        with pytest.raises(zcore.ZcoreError, match="the values differed in one of the last"):
            engine.save(tmp_path / "saved", model=model)
        assert not (tmp_path / "saved").exists()

    spawn_on_strict_sim(rank, 2)


def test_a_rank_that_runs_the_model_alone_is_told_so():
    def rank(rank):
        engine = zcore.launch(topology=TENSOR, timeout=30)
        model, _ = engine.prepare(language_model())
        with pytest.raises(zcore.ZcoreError, match="must all come here"):
            own_loss(model, text(0, 0)) if rank == 0 else engine.device_mesh()

    spawn(rank, 2)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("launch", [spawn, spawn_on_strict_sim])
@pytest.mark.parametrize("fault", ["error", "logging"])
def test_a_rank_that_strays_within_a_pass_stops_the_engine_before_any_wrong_result(fault, launch):
    def rank(rank):
        engine, model, _ = check_parity(language_model(), TENSOR, steps=1, stage=1)
        batch = {key: each.to(engine.device) for key, each in text(0, 0).items()}

        def stray(module, args, output):
            hook.remove()
            if rank == 0:
                output.mean() if fault == "logging" else 1 / 0

        hook = model.model.layers[1].mlp.up_proj.register_forward_hook(stray)
        with pytest.raises(zcore.ZcoreError, match=r"have not made the same exchanges|out of step"), torch.no_grad():
            for _ in range(3):
                with contextlib.suppress(ZeroDivisionError):
                    own_loss(model, batch)

    launch(rank, 2, timeout=30)


@pytest.mark.slow
def test_a_checkpoint_resumes_under_any_other_arrangement(tmp_path):
    """All ranks pass one batch, so that each arrangement has the same steps to make."""
    stops = [(4, BOTH), (2, TENSOR), (3, "context"), (2, "data"), (4, [HYBRID, TENSOR]), (1, "data")]
    adam = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-4)

    def rank(step, topology):
        engine, model = zcore.launch(topology=topology), language_model("qwen3")
        model, optimizer = engine.prepare(model, adam(model.parameters()))
        if step:
            engine.load(tmp_path / str(step), model=model, optimizer=optimizer)
        train(model, optimizer, [0], steps=[step])
        engine.save(tmp_path / str(step + 1), model=model, optimizer=optimizer)
        return model.state_dict(), optimizer.state_dict()["state"]

    plain = language_model("qwen3")
    train(plain, optimizer := adam(plain.parameters()), [0], steps=range(len(stops)))
    for step, (ranks, topology) in enumerate(stops):
        state = spawn(lambda: rank(step, topology), ranks)[0]  # noqa: B023
    torch.testing.assert_close(state, (plain.state_dict(), optimizer.state_dict()["state"]), rtol=1e-4, atol=1e-5)


def test_the_arrangement_is_offered_as_a_device_mesh():
    def rank(rank):
        with zcore.launch(topology=[HYBRID, TENSOR]) as engine:
            mesh = engine.device_mesh()
            assert (mesh.mesh_dim_names, mesh.mesh.tolist()) == (("replicate", "data", "tensor"), [[[0, 1]], [[2, 3]]])
            dist.all_reduce(total := torch.tensor(rank), group=mesh["replicate"].get_group())
            assert [type(each).__name__ for each in engine.topology] == ["HybridTopology", "TensorTopology"]
            with zcore.launch(topology=mesh) as again:
                assert again.device_mesh().mesh.tolist() == mesh.mesh.tolist()
            return engine.data_rank, engine.data_size, int(total)

    assert spawn(rank, 4) == [(0, 2, 2), (0, 2, 4), (1, 2, 2), (1, 2, 4)]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("names", "shares"), [(("tp", "dp"), [0, 1, 1, 0]), (("dp_replicate", "cp"), [1, 1, 0, 0]), (("ep", "cp"), None)]
)
def test_a_device_mesh_of_the_users_is_followed(names, shares):
    model = language_model("llama" if shares else "mixtral")

    def rank():
        return check_parity(model, DeviceMesh("cpu", [[3, 2], [0, 1]], mesh_dim_names=names))[0].data_rank

    assert spawn(rank, 4) == (shares or [1, 1, 0, 0])


def test_arrangements_that_cannot_be_are_refused():
    def rank():
        mesh = functools.partial(init_device_mesh, "cpu", (2, 2))
        for topology, message in [
            ({"name": "context", "size": 3}, "4 ranks cannot be divided into groups of 3.*among: 1, 2, 4"),
            ([CONTEXT, TENSOR | {"size": 4}], 'groups of 8.*"context" of size=2 times "tensor" of size=4'),
            (["context", "tensor"], "cannot each take all the ranks"),
            ([CONTEXT, CONTEXT], 'axis "context" twice'),
            (CONTEXT | {"size": 0}, "size=0 is not valid"),
            (mesh(), "Give each dimension a different one of"),
            (mesh(mesh_dim_names=("dp", "pp")), '"pp"'),
            ([mesh(mesh_dim_names=("dp", "tp")), TENSOR | {"size": 4}], 'axis "tensor" of size=4, but the DeviceMesh'),
        ]:
            with pytest.raises(zcore.ZcoreError, match=message):
                zcore.launch(topology=topology)
        engine = zcore.launch(topology=[HYBRID, TENSOR | {"size": 4}])
        with pytest.raises(zcore.ZcoreError, match="each copy of it is on 2 ranks, which do not hold its 4 parts"):
            engine.prepare(language_model(num_key_value_heads=4))

    spawn(rank, 4)
