import pytest
import targets
import torch
import transformers
from edits import edit_json

from bench import testing as tiny
from bench.common.errors import InputError
from bench.models.anatomy import EMBED, Part
from bench.models.batch import Batch, Query
from bench.models.codec import Codec
from bench.models.forward import examine
from bench.models.loading.networks import load_codec, load_network
from bench.models.loading.source import find_model
from bench.models.weights import copy_with_weights, redraw


def mixed_batch():
    generator = torch.Generator().manual_seed(0)
    lengths = [40, 3, 1, 25, 1, 17, 2]  # Some are longer than the sliding windows.
    return Batch(Query(tuple(torch.randint(3, tiny.VOCAB, (n,), generator=generator).tolist())) for n in lengths)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_running_in_parts_equals_running_whole(family):
    net, batch = tiny.network(family), mixed_batch()
    network, expected = examine(net), targets.logits(net, batch)
    torch.testing.assert_close(network.run(network.anatomy.whole, batch), expected, atol=1e-5, rtol=1e-5)
    hidden = None
    for block in range(EMBED, 4):
        hidden = network.run(Part(block, block), batch, hidden)
    torch.testing.assert_close(hidden, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_module_alone_gives_what_it_gave_inside_the_model(family):
    network, batch = examine(tiny.network(family)), mixed_batch()
    layer = f"{network.anatomy.layers_name}.1."
    modules = [name for name in network.anatomy.cuttable if name.startswith(layer)]
    assert any("attn" in name.split(".")[-1] or name.endswith("attention") for name in modules)
    _, seen = network.tap(Part(EMBED, 1), batch, None, modules)
    for name, (entered, left) in seen.items():
        torch.testing.assert_close(network.run(Part(1, 1, name), batch, entered), left, atol=1e-5, rtol=1e-5)


def test_packed_queries_attend_only_to_themselves_and_at_their_own_cost():
    network = examine(tiny.network())
    batch = Batch(Query(tuple(range(3, 3 + length))) for length in (200, 100, 5, 1))
    with torch.profiler.profile(record_shapes=True) as profile:
        network.run(Part(EMBED, 0), batch)
    calls = [event for event in profile.events() if event.name.endswith("flash_attention_for_cpu")]
    assert [event.input_shapes[0][2] for event in calls] == [200, 100, 6]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_several_packed_rows_equal_one_by_one(family, monkeypatch):
    monkeypatch.setattr("bench.models.batch.LONGEST_ROW", 0)
    net, batch = tiny.network(family), mixed_batch()
    network = examine(net)
    assert network.anatomy.packs
    torch.testing.assert_close(
        network.run(network.anatomy.whole, batch), targets.logits(net, batch), atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_gradients_through_packed_parts_equal_autograd_on_the_plain_model(family):
    net, batch = tiny.network(family), mixed_batch()
    network = examine(net)
    weights = list(net.requires_grad_().parameters())
    ours = torch.autograd.grad(network.run(network.anatomy.whole, batch).square().mean(), weights)
    torch.testing.assert_close(ours, torch.autograd.grad(targets.logits(net, batch).square().mean(), weights))


@pytest.mark.parametrize(
    ("family", "embedding", "head"),
    [
        ("llama", ["model.embed_tokens.weight"], ["model.norm.weight", "lm_head.weight"]),
        (
            "gpt2",
            ["transformer.wte.weight", "transformer.wpe.weight"],
            ["transformer.ln_f.weight", "transformer.ln_f.bias", "lm_head.weight"],
        ),
        (
            "opt",
            [f"model.decoder.{name}.weight" for name in ("embed_tokens", "embed_positions", "project_in")],
            ["model.decoder.project_out.weight", "lm_head.weight"],
        ),
    ],
)
def test_weights_outside_the_layers_fall_on_the_right_side(family, embedding, head):
    anatomy = examine(tiny.network(family)).anatomy
    assert (anatomy.embedding_weights, anatomy.head_weights) == (embedding, head)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_redrawn_vectors_equal_a_new_models_and_matrices_are_xavier(family):
    net = tiny.network(family)
    anatomy = examine(net).anatomy
    for name, fresh in transformers.AutoModelForCausalLM.from_config(net.config).named_parameters():
        drawn = redraw(anatomy, name, seed=1)
        if fresh.ndim == 1:
            assert torch.equal(drawn, fresh), name
        else:
            stock = torch.nn.init.xavier_uniform_(torch.empty(fresh.shape))
            assert drawn.abs().max().item() == pytest.approx(stock.abs().max().item(), rel=0.05)


def test_a_variant_keeps_ties_and_leaves_the_original_alone():
    net = tiny.network()
    other = copy_with_weights(net, {"lm_head.weight": torch.zeros(tiny.VOCAB, 32)})
    assert other.lm_head.weight is other.model.embed_tokens.weight
    assert not other.lm_head.weight.any()
    assert net.lm_head.weight.any()


def test_rows_before_an_answer():
    batch = Batch([Query((5, 6, 7, 8), answer=2), Query((9, 10, 11)), Query((12, 13), answer=2)])
    assert batch.ids[batch.before_answer + 1].tolist() == [7, 8, 10, 11]


@pytest.mark.parametrize("adds_bos", [True, False])
def test_one_bos_where_the_model_wants_one(adds_bos):
    codec = Codec(tiny.tokenizer(adds_bos))
    assert codec.encode("hi").count(1) == adds_bos
    assert codec.encode(codec.render([{"role": "user", "content": "hi"}])).count(1) == 1


def test_a_models_digest_follows_its_content_and_not_its_place(tmp_path):
    digests = [find_model(str(tiny.save(tmp_path / f"m{i}", seed=seed))).digest for i, seed in enumerate([0, 0, 1])]
    assert digests[0] == digests[1] != digests[2]


def test_an_encoder_is_refused(tmp_path):
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=10)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="not a decoder-only"):
        load_network(find_model(str(tmp_path)), "cpu", "float32")


def test_a_checkpoint_with_missing_weights_is_refused(tmp_path):
    edit_json(tiny.save(tmp_path) / "config.json", tie_word_embeddings=False)
    with pytest.raises(InputError, match=r"lacks lm_head\.weight"):
        load_network(find_model(str(tmp_path)), "cpu", "float32")


def test_a_missing_or_oversized_tokenizer_is_refused(tmp_path):
    tiny.network().save_pretrained(tmp_path / "bare")
    for folder in (tmp_path / "bare", tiny.save(tmp_path / "small", vocab_size=100)):
        with pytest.raises(InputError, match="tokenizer"):
            load_codec(find_model(str(folder)), chat=False)
