"""`topology="tensor"` gives plain PyTorch's result, and never gathers a matrix across the group."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import zcore
from parallel_support import TENSOR, Decoder, check_parity, decoder_loss, language_model, own_loss, sgd, text, train
from zcore._runtime.divided.divider import Divider
from zcore_zoo import spawn

PLAN = dict.fromkeys(["query", "key", "value", "blocks.*.up"], "colwise")
PLAN |= dict.fromkeys(["out", "blocks.*.down", "embedding"], "rowwise")


def on_ranks(count, model, topology=TENSOR, **options):
    def rank():
        check_parity(model, topology, **options)

    spawn(rank, count)


def test_a_home_made_model_keeps_its_number_of_heads_its_dropout_and_its_tied_head():
    on_ranks(4, Decoder(), TENSOR | {"plan": PLAN}, loss_of=decoder_loss)


@pytest.mark.slow
def test_any_plan_gives_the_plain_result():
    from torch.distributed.tensor.parallel import ColwiseParallel

    plan = {"query": "rowwise", "out": ColwiseParallel(), "down": "colwise_rep", "embedding": "embedding_colwise"}
    on_ranks(2, Decoder(), TENSOR | {"plan": plan}, loss_of=decoder_loss)


@pytest.mark.slow
def test_gpt2s_transposed_layers_follow_a_plan_from_a_file(tmp_path):
    import transformers

    settings = tmp_path / "zcore.toml"
    settings.write_text('[topology]\nname = "tensor"\n[topology.plan]\nmlp.c_fc = "Colwise"\n"mlp.c_proj" = "rowwise"')
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2, attn_pdrop=0, eos_token_id=1)
    on_ranks(2, transformers.GPT2LMHeadModel(config), zcore.load_settings(settings)["topology"])


def with_lora(model):
    import peft

    options = {"target_modules": "all-linear", "lora_dropout": 0.2, "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(r=3, modules_to_save=["lm_head"], **options))


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("kind", ["qwen3", "lora", "olmo2", "mixtral"])
def test_a_rank_gathers_half_of_the_weights_and_no_tensor_is_made_whole(kind):
    model = with_lora(language_model(attention_bias=True)) if kind == "lora" else language_model(kind)
    gathered = []

    class Sizes(zcore.PlacementStrategy):
        def place(self, units, budget):
            gathered.append(sum(unit.gathered for unit in units))
            return [zcore.UnitPlacement()] * len(units)

    def rank():
        whole, shapes = sum(each.nbytes for each in model.parameters()), [each.shape for each in model.parameters()]
        with mock.patch.object(Divider, "whole", autospec=True, side_effect=Divider.whole) as made_whole:
            check_parity(model, TENSOR, placement=Sizes())
        assert not [args[2] for args, _ in made_whole.call_args_list if args[2:] and args[0].cut_of(args[1])]
        assert [each.shape for each in model.parameters()] == shapes
        assert all(each.is_contiguous() for each in model.state_dict().values())
        assert 0.5 < gathered[0] / whole <= 0.55

    spawn(rank, 4)


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 2}], ids=str)
@pytest.mark.slow(keep=1)
def test_generate(options):
    def rank():
        _, *models = check_parity(language_model("mistral"), TENSOR, steps=1)
        results = []
        for model in models:
            torch.manual_seed(0)
            results.append(model.generate(text(0, 0)["input_ids"], max_new_tokens=5, **options))
        assert torch.equal(*results)

    spawn(rank, 2)


@pytest.mark.slow
def test_a_model_that_was_built_in_shards_takes_writes_and_an_optimizer_of_whole_matrices():
    def run(model, prepare, shares):
        matrices = [each for each in model.parameters() if each.ndim == 2]
        model, optimizer = prepare(model, torch.optim.Adafactor(matrices))
        down = model.model.layers[0].mlp.down_proj.weight
        down.data = torch.linspace(-1, 1, down.numel()).view(down.shape)
        with torch.no_grad():
            down[3, 5:] = 0.5
        train(model, optimizer, shares)
        return copy.deepcopy(model).state_dict()

    def rank():
        expected = run(language_model(), lambda *both: both, [0, 1])
        engine = zcore.launch(topology=TENSOR)
        with engine.init():
            model = language_model()
        torch.testing.assert_close(run(model, engine.prepare, [engine.data_rank]), expected, rtol=1e-4, atol=1e-5)

    spawn(rank, 4)


def test_a_later_model_needs_no_plan():
    def rank():
        engine, model, _ = check_parity(language_model(), TENSOR, steps=1)
        critic = nn.Linear(64, 1)
        expected = copy.deepcopy(critic)
        critic, _ = engine.prepare(critic, sgd(critic))
        logits = model(**text(0, 0)).logits
        torch.testing.assert_close(critic(logits).sum(), expected(logits).sum())
        assert own_loss(model, text(0, 0)).isfinite()

    spawn(rank, 2)


def test_what_does_not_divide_is_refused_with_the_sizes_that_would():
    cases = [
        (
            language_model(),
            {},
            r"the 2 heads of model.layers.0.self_attn.k_proj.weight do not divide over size=4: 2 = 4 x 0 \+ 2. "
            "Use size 1 or 2,",
        ),
        (language_model(num_key_value_heads=4, intermediate_size=50), {}, r"50 = 4 x 12 \+ 2. Use size 1 or 2,"),
        (language_model(num_key_value_heads=4, vocab_size=65), {}, "Use size 1,.*pad the vocabulary to 68"),
        (language_model("mixtral", num_key_value_heads=4, num_local_experts=6), {}, "the 6 experts of"),
        (Decoder(), {}, "Decoder has no tp_plan"),
        (Decoder(), {"plan": {"blocks.*.upp": "colwise"}}, r"matches no module.*blocks\.\*\.up"),
        (Decoder(), {"plan": {"blocks.*": "colwise"}}, "is a Block, which cannot be cut"),
        (Decoder(), {"plan": {"up": "colwize"}}, "the style 'colwize'.*colwise"),
        (Decoder(), {"plan": ["up"]}, "Give a table"),
    ]

    def rank():
        for model, options, message in cases:
            with (
                pytest.raises(zcore.ZcoreError, match=message),
                zcore.launch(topology={"name": "tensor"} | options) as e,
            ):
                e.prepare(model)
        check_parity(cases[2][0], {"name": "tensor", "vocabulary": False}, steps=1)

    spawn(rank, 4)
