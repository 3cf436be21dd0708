"""`topology="context"` gives plain PyTorch's result, with a share of the activations, or refuses the model."""

import copy
import functools
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zcore
from parallel_support import Decoder, check_parity, decoder_loss, language_model, own_loss, text
from zcore_context._mixing import MixingGuard
from zcore_zoo import spawn


def on_ranks(count, model, topology="context", **options):
    def rank():
        check_parity(model, topology, **options)

    spawn(rank, count)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("heads", "key_heads", "ranks"), [(6, 2, 4), (2, 1, 3), (4, 1, 2), (8, 2, 4)])
def test_any_number_of_heads_and_any_length(heads, key_heads, ranks):
    model = language_model(hidden_size=24, num_attention_heads=heads, num_key_value_heads=key_heads)
    on_ranks(ranks, model, data=lambda step, share: text(step, share, length=[13, 2, 5][step]))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_packed_sequences_do_not_see_each_other(family):
    def packed(step, share):
        ids = text(step, share, length=17, rows=1)["input_ids"]
        positions = torch.cat([torch.arange(length) for length in (3, 9, 5)])[None]
        return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}

    model, batch = language_model(family, use_cache=False), packed(0, 0)
    alone = model(input_ids=batch["input_ids"][:, 3:12]).logits
    torch.testing.assert_close(model(**batch).logits[:, 3:12], alone)
    on_ranks(3, model, data=packed)


def test_a_rank_may_have_no_label_at_all():
    def prompted(step, share):
        batch = text(step, share)
        batch["labels"][:, :9] = -100
        return batch

    on_ranks(2, language_model(), data=prompted)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_home_made_model_keeps_its_own_positions_dropout_and_loss(dim):
    topology = {"name": "context", "size": 2, "dim": dim}
    on_ranks(4, Decoder(sequence_dim=dim), topology, loss_of=decoder_loss)


@pytest.mark.slow
def test_torchs_own_transformer_layers_are_divided_too():
    layer = nn.TransformerEncoderLayer(16, 4, 32, dropout=0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def loss_of(model, batch):
        x = F.one_hot(batch["input_ids"] % 16, 16).float()
        return (model(x, src_key_padding_mask=batch["attention_mask"] == 0) - x).square().mean()

    def rank():
        with mock.patch.object(MixingGuard, "before_gather", side_effect=AssertionError):
            check_parity(model, "context", loss_of=loss_of)

    spawn(rank, 3)


def test_inputs_are_found_by_name_also_in_a_dict():
    class Wrapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder, self.seen = Decoder(), []

        def forward(self, weight, batch):
            self.seen.append(type(batch["input_ids"]) is torch.Tensor)
            return decoder_loss(self.decoder, batch) * weight

    def rank():
        topology = {"name": "context", "inputs": "input_ids"}
        _, model, _ = check_parity(Wrapped(), topology, loss_of=lambda model, batch: model(torch.tensor(2.0), batch))
        assert not any(model.seen)
        with pytest.raises(zcore.ZcoreError, match=r"no tensor named input_ids.*weight, batch, tokens"):
            model(torch.tensor(2.0), {"tokens": torch.ones(2, 4)})

    spawn(rank, 2)


def saved_bytes(model, batch):
    """Of all that autograd keeps, but for weights."""
    sizes = {}

    def pack(tensor):
        if type(tensor) is torch.Tensor:
            sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        own_loss(model, batch).backward()
    return sum(sizes.values())


def test_a_rank_of_four_saves_little_more_than_a_quarter():
    model, ids = language_model(num_key_value_heads=4), text(0, 0, length=256)["input_ids"]

    def rank():
        return saved_bytes(zcore.launch(topology="context").prepare(model)[0], {"input_ids": ids, "labels": ids})

    assert 0.25 <= max(spawn(rank, 4)) / spawn(rank, 1)[0] <= 0.3


def test_the_layers_share_one_dense_mask():
    def rank():
        engine, sizes = zcore.launch(topology="context"), []
        for family in ("llama", "mistral"):
            model, ids = language_model(family, num_hidden_layers=3), text(0, 0, length=64)["input_ids"]
            sizes.append(saved_bytes(engine.prepare(model)[0], {"input_ids": ids, "labels": ids}))
        return sizes[1] - sizes[0]

    mask, repeated_keys_and_values = 2 * 64 * 64 * 4, 3 * 2 * (2 * 64 * 8 * 4)
    assert 0 < spawn(rank, 2)[0] <= mask + repeated_keys_and_values


@pytest.mark.slow
def test_the_models_own_attention_kernel_runs_on_whole_sequences_and_a_share_of_the_heads():
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

    seen = set()

    def kernel(module, query, *args, **kwargs):
        assert type(query) is torch.Tensor
        seen.add(tuple(query.shape))
        return sdpa_attention_forward(module, query, *args, **kwargs)

    def rank():
        transformers.AttentionInterface.register("own", kernel)
        transformers.AttentionMaskInterface.register("own", sdpa_mask)
        check_parity(language_model(attn_implementation="own"), "context")
        return seen

    assert spawn(rank, 4)[0] == {(2, 4, 13, 8), (2, 1, 13, 8)}  # in the plain model, and in the prepared one


@pytest.mark.slow
@pytest.mark.needs("zcore-quantized", "bitsandbytes")
def test_a_quantized_layer_gets_only_this_ranks_tokens():
    import bitsandbytes as bnb

    model = Decoder()
    layer = model.blocks[0].up = bnb.nn.Linear4bit(16, 64, bias=False, compute_dtype=torch.float32).to("cpu")

    def rank():
        rows = set()
        _, prepared, _ = check_parity(model, "context", loss_of=decoder_loss, steps=1)
        layer.register_forward_pre_hook(lambda module, args: rows.add((type(args[0]), args[0].shape[1])))
        decoder_loss(prepared, text(0, 0, length=12))
        assert rows == {(torch.Tensor, 6)}

    spawn(rank, 2)


def looped(x):
    states = [x[:, 0]]
    for place in range(1, x.shape[1]):
        states.append(states[-1] / 2 + x[:, place])
    return torch.stack(states, 1)


MIXERS = {
    r"blocks\.1\.mix, which is a Conv1d": nn.Conv1d(16, 16, 3),
    r"blocks\.1\.mix, which is a GRU": nn.GRU(16, 16),
    "by conv1d": lambda x: F.conv1d(x.mT, torch.ones(16, 16, 3), padding=1).mT,
    "by cumsum": lambda x: x.cumsum(1),
    "by a scan": looped,
}


def test_a_model_that_mixes_tokens_outside_attention_is_refused_by_name():
    def rank():
        engine = zcore.launch(topology="context")
        for message, mixer in MIXERS.items():
            model = Decoder()
            model.blocks[1].mix = mixer
            with pytest.raises(zcore.ZcoreError, match=f"Decoder mixes tokens.*{message}"):
                decoder_loss(engine.prepare(model)[0], text(0, 0))

    spawn(rank, 2)


def test_generation_and_copies_of_the_model_are_as_without_it():
    def rank(rank):
        _, model, plain = check_parity(language_model(), "context", steps=1)
        prompt = text(0, 0)["input_ids"]
        generate = functools.partial(type(plain).generate, inputs=prompt, max_new_tokens=3)
        assert torch.equal(generate(model), generate(plain))
        for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            torch.testing.assert_close(own_loss(clone, text(0, rank)), own_loss(plain, text(0, rank)))

    spawn(rank, 2)


def test_bad_options_are_refused():
    def rank():
        for options, message in [({"dim": 1.5}, "dim=1.5"), ({"inputs": 3}, "inputs=3")]:
            with pytest.raises(zcore.ZcoreError, match=message):
                zcore.launch(topology={"name": "context"} | options)
        model, _ = zcore.launch(topology={"name": "context", "dim": 2}).prepare(Decoder())
        with pytest.raises(zcore.ZcoreError, match=r"tokens has the shape \[2, 13\].*dim=2"):
            decoder_loss(model, text(0, 0))

    spawn(rank, 2)
