"""Settings, launch and prepare."""

import copy
import io
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import zcore
from support import prepared, run, sgd, spawn_on_sim, stack, train
from zcore import ShardedParam, ShardedTensor, ZcoreError
from zcore._kernel.settings import Settings
from zcore._runtime.engine.settings_files import read_values
from zcore_shard_tensor import TensorShardStrategy
from zcore_zoo import spawn

TOML = '# réglages\nstage = 2\nhost_memory = "2 gb"\n\n[sharding]\nname = "tensor"\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "zcore.toml").write_text(TOML, encoding, newline=newline)
    settings = Settings(**read_values(tmp_path / "zcore.toml", {}))
    assert (settings.stage, settings.host_memory, settings.sharding.name) == (2, 2 * 10**9, "tensor")


def test_keywords_win_over_the_file(tmp_path):
    (tmp_path / "zcore.toml").write_text(TOML)
    settings = Settings(**read_values(str(tmp_path / "zcore.toml"), {"stage": 1}))
    assert (settings.stage, settings.host_memory) == (1, 2 * 10**9)


@pytest.mark.parametrize(
    ("text", "size"),
    [("20GB", 20 * 10**9), ("512 MiB", 2**29), ("512mib", 2**29), (" 1.1Gb ", 11 * 10**8), ("7", 7), (2e9, 2 * 10**9)],
)
def test_sizes_are_read_in_any_letter_case(text, size):
    assert Settings(device_memory=text).device_memory == size


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stgae": 3}, '"stgae" is not a setting. Did you mean "stage"?'),
        ({"stage": 4}, "stage=4 is not valid. Use 3 or 2 or 1"),
        ({"stage": True}, "stage=True"),
        ({"precision": "float8"}, "Use 'fp32' or 'bf16' or 'fp16'"),
        ({"reduce_dtype": "fp16"}, "reduce_dtype='fp16'"),
        ({"host_memory": "20Q"}, "host_memory='20Q' is not a size"),
        ({"host_memory": "1,5GB"}, "is not a size"),
        ({"unit_size": -1}, "unit_size=-1 is not a size"),
        ({"timeout": 0}, "positive number of seconds"),
        ({"device": "gpu"}, "not a torch device"),
        ({"device": "mtia"}, 'device="mtia" is not available'),
        ({"group": [0]}, "not a process group"),
        ({"sharding": "buckets"}, 'Did you mean "bucket"?'),
        ({"sharding": {"size": 1}}, 'Add "name"'),
        ({"sharding": {"name": "bucket", "size": 1}}, "unexpected keyword argument 'size'"),
        ({"sharding": TensorShardStrategy}, "not a zcore.ShardingStrategy"),
        ({"placement": "nowhere"}, r'placement "nowhere" is not installed \(installed: .*device'),
        ({"path": "missing.toml"}, "missing.toml cannot be read"),
        ({"path": {"stage": 1}}, "Pass other settings as keywords"),
    ],
    ids=lambda value: str(value)[:40] if isinstance(value, dict) else "",
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ZcoreError, match=message):
        zcore.launch(**settings)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"precision = bf16", "not valid TOML.*line 1"), (b"# \xe9", "not UTF-8"), (b"[zcore]\nstage = 1", '"zcore" in')],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "zcore.toml").write_bytes(content)
    with pytest.raises(ZcoreError, match=message):
        zcore.launch(tmp_path / "zcore.toml")


@pytest.mark.sample(3)
@pytest.mark.parametrize("odd", [0, 2])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stgae": 3}, '"stgae" is not a setting'),
        ({"offload": "tape"}, 'offload "tape" is not installed'),
        ({"stage": 2}, r"disagree at launch, on stage \(.*rank {odd}: 2"),
        ({"sharding": "tensor"}, 'on sharding .*rank {odd}: "tensor"'),
    ],
    ids=["misspelt", "missing", "stage", "sharding"],
)
def test_one_ranks_settings_are_an_error_on_every_rank(settings, message, odd):
    def rank(rank):
        with pytest.raises(ZcoreError, match=message.format(odd=odd)):
            zcore.launch(**settings if rank == odd else {})
        train(*prepared()[1:])  # a later launch is none the worse

    spawn(rank, 3)


@pytest.mark.parametrize("init", [False, True])
@pytest.mark.parametrize(
    ("other", "message"), [({"width": 9}, r"\[8, 8\].*\[9, 9\]"), ({"layers": 5}, "4.0.weight|new")]
)
def test_ranks_that_build_different_models_are_told_where(other, message, init):
    def rank(rank):
        engine = zcore.launch()
        with pytest.raises(ZcoreError, match=message):
            if init:
                with engine.init():
                    stack(**other if rank else {})
            engine.prepare(stack(**other if rank else {}))

    spawn(rank, 2)


@pytest.mark.slow
def test_plain_python_is_one_rank_and_may_launch_again():
    code = """
import torch, zcore
for stage in (3, 1):
    with zcore.launch(stage=stage, device="cpu") as engine:
        model, _ = engine.prepare(torch.nn.Linear(2, 2))
        print(engine.rank, engine.world_size, engine.device, len(model(torch.ones(2))))
"""
    done = run([sys.executable, "-c", code])
    assert (done.stdout, done.stderr) == ("0 1 cpu 2\n" * 2, "")


def test_engines_on_separate_groups_do_not_meet():
    def rank(rank):
        group = [dist.new_group(members) for members in ([0, 2], [1])][rank % 2]
        for _ in range(1 + rank % 2):
            engine, model, _ = prepared(nn.Linear(1, 1, bias=False), group=group)
        model(torch.tensor([float(rank)])).backward()
        return engine.rank, engine.world_size, model.weight.grad.item()

    assert spawn(rank, 3) == [(0, 2, 1.0), (0, 1, 1.0), (1, 2, 1.0)]


def test_the_engine_shows_its_strategies_and_takes_instances():
    def rank():
        sharding = TensorShardStrategy()
        engine = zcore.launch(sharding=sharding, offload={"name": "host"})
        assert engine.sharding is sharding
        assert engine.offload.state_tier == "host"
        assert isinstance(engine.placement, zcore.PlacementStrategy)
        assert isinstance(engine.topology, zcore.TopologyStrategy)

    spawn(rank, 1)


def test_prepare_keeps_the_objects_and_moves_them_to_the_device():
    def rank():
        model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))
        before = [(name, id(p), p.shape) for name, p in model.named_parameters()]
        engine, same, _ = prepared(model)
        assert same is model and type(model) is nn.Sequential and engine.device == torch.device("sim", 0)
        assert [(name, id(p), p.shape) for name, p in model.named_parameters()] == before
        assert all(isinstance(p, nn.Parameter) and p.is_leaf for p in model.parameters())
        assert {t.device for t in [*model.parameters(), *model.buffers()]} == {engine.device}
        assert {(type(t), t.device.type) for t in model.state_dict().values()} == {(torch.Tensor, "cpu")}

    spawn_on_sim(rank, 2)


def test_init_gives_rank_0s_values_and_leaves_each_generator_as_it_would_be():
    def build(rank):
        torch.manual_seed(rank)
        return nn.Transformer(8, 2, 2, 1, 10, batch_first=True), torch.rand(1)

    def rank(rank):
        engine = zcore.launch()
        with engine.init():
            model, draw = build(rank)
        assert draw == build(rank)[1]
        assert_close(engine.prepare(model)[0].state_dict(), build(0)[0].state_dict(), rtol=0, atol=0)

    spawn(rank, 3)


def test_tied_weights_stay_tied_in_the_state_dict():
    def rank():
        model = stack()
        model[1][0].weight = model[0][0].weight
        state = prepared(model)[1].state_dict()
        assert state["0.0.weight"].data_ptr() == state["1.0.weight"].data_ptr()

    spawn(rank, 3)


def test_a_copy_or_a_pickle_is_a_plain_model():
    def rank():
        reference, (engine, model, _), file = stack(), prepared(), io.BytesIO()
        torch.save(model, file)
        copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
        engine.close()
        train(reference, sgd(reference))
        for each in copies:
            assert {type(p) for p in each.parameters()} == {nn.Parameter}
            train(each, sgd(each))
            assert_close(each.state_dict(), reference.state_dict())

    spawn(rank, 2)


@pytest.mark.parametrize("norm_type", [1, 2, float("inf")])
def test_clipping_returns_the_global_norm(norm_type):
    def rank():
        reference, (engine, model, _) = stack(), prepared()
        for each in (reference, model):
            each(torch.ones(8)).sum().backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.1, norm_type)
        assert_close(engine.clip_grad_norm_(model, 0.1, norm_type), norm)
        assert_close([p.grad + 0 for p in model.parameters()], [p.grad for p in reference.parameters()])

    spawn(rank, 3)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_a_sharded_param_keeps_its_values_after_release(world):
    def rank():
        whole = torch.arange(6.0 * world).view(2 * world, 3)
        parameter = nn.Parameter(whole.clone())
        parameter.grad = -whole
        sharded, strategy = ShardedParam(parameter), TensorShardStrategy()
        strategy.shard([sharded.data, sharded.grad])
        sharded.release()
        assert (parameter.untyped_storage().nbytes(), parameter.grad) == (0, None)
        assert isinstance(sharded.data, ShardedTensor) and sharded.data.is_sharded
        assert (list(sharded.data.shape), sharded.data.origin_shape) == ([6], whole.shape)
        strategy.gather([sharded.data, sharded.grad])
        assert torch.equal(sharded.data.payload, whole) and torch.equal(sharded.grad.payload, -whole)

    spawn(rank, world)


def test_any_module_or_container_gives_a_plain_state_dict():
    def rank():
        _, model, _ = prepared(precision="bf16")
        state = nn.ModuleDict({"encoder": model[0]}).state_dict()
        assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
        assert_close(state, stack()[0].state_dict(prefix="encoder."), rtol=0, atol=0)

    spawn(rank, 2)
