from dataclasses import replace

import pytest
import torch
import transformers as tf

from bench import Transform
from bench import testing as tiny
from bench.common.errors import InputError
from bench.models import device_policy
from bench.models.codec import Codec
from bench.models.cpu import masks
from bench.models.forward import examine
from bench.models.inference import likelihood, tiled_mask
from bench.models.inference.generation import MASKABLE, generate, is_maskable
from bench.models.inference.likelihood import Request, encode_pair, encode_pairs, likelihoods, rolling_windows
from bench.models.inference.lower_states import LowerStates
from bench.models.inference.predictor import Predictor, prefix_keys
from bench.models.weights import copy_with_weights, redraw

CODEC = Codec(tiny.tokenizer())
SHOTS = "Q: one and one?\nA: two\n\nQ: two and two?\nA: four\n\n"
PAIRS = [
    *((f"{SHOTS}Q: three and {n}?\nA:", a) for n in ("one", "ten") for a in (" four", " fourteen", " five", " f")),
    ("Short", " and a continuation that is longer than a sliding window"),
    ("Short and", " a"),
    ("x", "y"),
    ("x", "z"),
    ("x", "y"),
    ("", "No context"),
]
REQUESTS = [encode_pair(CODEC, *pair) for pair in PAIRS]
WINDOWED = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
MORE_FAMILIES = {
    "gemma": (tf.GemmaConfig, {**tiny.GROUPED, "head_dim": 8}),
    "phi3": (tf.Phi3Config, {**tiny.GROUPED, "sliding_window": 8}),
    "qwen3": (tf.Qwen3Config, {**tiny.GROUPED, "head_dim": 8, **WINDOWED}),
    "qwen2-windowed": (tf.Qwen2Config, {**tiny.GROUPED, **WINDOWED}),
    "mistral-unwindowed": (tf.MistralConfig, {**tiny.GROUPED, "sliding_window": None}),
}
UNMASKABLE = {
    "bloom": (tf.BloomConfig, {"hidden_size": 32, "n_head": 4}),
    "mamba": (tf.MambaConfig, {"hidden_size": 32, "state_size": 4}),
    "longrope": (tf.Phi3Config, {**tiny.GROUPED, "original_max_position_embeddings": 40, "rope_parameters": LONG_ROPE}),
}


def set_policy(monkeypatch, **fields):
    monkeypatch.setattr(device_policy, "CPU", replace(device_policy.CPU, **fields))


@pytest.fixture(autouse=True)
def _short_passes_and_more_families(monkeypatch):
    set_policy(monkeypatch, scoring_tokens=23, logits_at_once=11 * tiny.VOCAB)
    monkeypatch.setattr(masks, "BLOCK_QUERIES", 3)
    monkeypatch.setattr(likelihood, "CPU_SOFTMAX_ROWS", 5)
    monkeypatch.setattr(tiny, "FAMILIES", {**tiny.FAMILIES, **MORE_FAMILIES, **UNMASKABLE})


def noisy(logits, generator):
    return logits + torch.randn(logits.shape, generator=generator)


class Noisy(Transform):
    def batched(self, logits, positions):
        return logits + positions.randn(logits.shape[1])


def alone(predictor, request):
    ids = (request.context + request.continuation)[:-1]
    logits = predictor.serve(predictor.net(torch.tensor([ids])).logits[0], prefix_keys(ids))
    logprobs = logits[-len(request.continuation) :].log_softmax(-1)
    return float(logprobs.gather(1, torch.tensor(request.continuation)[:, None]).double().sum())


def assert_exact(predictor, requests=REQUESTS, **options):
    expected = [alone(predictor, request) for request in requests]
    assert [found.logprob for found in likelihoods(predictor, requests, **options)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *MORE_FAMILIES])
def test_the_trie_equals_each_sequence_run_alone(family):
    net = tiny.network(family)
    assert is_maskable(net)
    assert_exact(Predictor(net, CODEC))
    net.set_attn_implementation("eager")
    assert_exact(Predictor(net, CODEC))


def test_every_family_on_the_fast_path_is_tested():
    assert set(tiny.FAMILIES) >= MASKABLE


@pytest.mark.parametrize("family", UNMASKABLE)
def test_other_architectures_take_the_plain_path(family):
    net = tiny.network(family, layers=2)
    assert not is_maskable(net)
    assert_exact(Predictor(net, CODEC))


@pytest.mark.parametrize("family", [*MORE_FAMILIES, "bloom", "mamba"])
def test_what_is_generated_is_scored_as_greedy(family):
    predictor = Predictor(tiny.network(family, layers=2), CODEC)
    prompts = [request.context for request in REQUESTS[3:10]]
    written = [Request(p, new) for p, new in zip(prompts, generate(predictor, prompts, 10), strict=True) if new]
    altered = [Request(context, [*new[:-1], (new[-1] + 1) % tiny.VOCAB]) for context, new in written]
    assert len(written) > 4
    found = [result.greedy for result in likelihoods(predictor, written + altered)]
    assert found == [True] * len(written) + [False] * len(written)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("batch_size", [1, 3, 16])
def test_the_plain_path_is_the_same_at_any_batch_size(family, batch_size):
    requests = REQUESTS + [encode_pair(CODEC, f"item {i}", " yes") for i in range(20)]
    assert_exact(Predictor(tiny.network(family), CODEC), requests, plain=True, batch_size=batch_size)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("noisy", [noisy, Noisy()])
def test_noise_is_on_every_position_and_follows_the_text(noisy, plain):
    net = tiny.network()
    served = Predictor(net, CODEC, noisy, stream=3)
    assert_exact(served, plain=plain)
    assert_exact(served, REQUESTS[:4:-1], plain=plain)
    others = (Predictor(net, CODEC), Predictor(net, CODEC, noisy, stream=4))
    for other in others:
        pairs = zip(likelihoods(served, REQUESTS, plain=plain), likelihoods(other, REQUESTS, plain=plain), strict=True)
        assert all(abs(a.logprob - b.logprob) > 1e-3 for a, b in pairs)


def test_each_prefix_runs_once_and_the_head_only_where_it_is_read():
    net, counts = tiny.network(), {"tokens": 0, "heads": 0}
    for name, module in (("tokens", net.get_input_embeddings()), ("heads", net.get_output_embeddings())):
        module.register_forward_pre_hook(lambda _, x, name=name: counts.update({name: counts[name] + x[0].shape[1]}))
    likelihoods(Predictor(net, CODEC), REQUESTS)
    sequences = [(tuple(context + continuation), len(context)) for context, continuation in REQUESTS]
    assert counts == {
        "tokens": len({ids[:end] for ids, _ in sequences for end in range(1, len(ids))}),
        "heads": len({ids[:end] for ids, first in sequences for end in range(first, len(ids))}),
    }


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_attention_between_unrelated_items_is_skipped(family):
    net, requests = tiny.network(family, layers=1), [Request([i, i + 1, i + 2], [7, 8]) for i in range(10, 15)]
    assert_exact(Predictor(net, CODEC), requests)
    with torch.profiler.profile(record_shapes=True) as profile:
        likelihoods(Predictor(net, CODEC), requests)
    keys = [
        event.input_shapes[1][2] for event in profile.events() if event.name == "aten::scaled_dot_product_attention"
    ]
    assert max(keys, default=0) <= 7
    assert keys or net.config._attn_implementation == "eager"


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *MORE_FAMILIES])
def test_a_gpus_tiles_equal_each_sequence_run_alone(family, monkeypatch):
    set_policy(monkeypatch, accelerator=True, scoring_tokens=70)
    for name, value in {"TILE_QUERIES": 4, "KEY_ALIGNMENT": 2}.items():
        monkeypatch.setattr(tiled_mask, name, value)
    tiles, gather = [], tiled_mask._tiles
    monkeypatch.setattr(tiled_mask, "_tiles", lambda *given: tiles.append(given[1].shape) or gather(*given))
    net = tiny.network(family, layers=2)
    requests = [Request([5, *range(i, i + 5 + i % 7)], [7, end, 9]) for i in range(10, 19) for end in (8, 20)]
    assert_exact(Predictor(net, CODEC, Noisy()), requests)
    assert tiles or net.config._attn_implementation == "eager"
    assert all(tokens < 20 for _, tokens in tiles)


@pytest.mark.parametrize("plain", [False, True])
def test_a_gpu_finds_the_same_greedy_tokens(plain, monkeypatch):
    predictor = Predictor(tiny.network(layers=1), CODEC, lambda logits, _: (logits > logits.median()).float())
    requests = [Request([1, first], [token]) for first in (5, 6) for token in range(12)]
    wanted = [found.greedy for found in likelihoods(predictor, requests)]
    set_policy(monkeypatch, accelerator=True)
    assert [found.greedy for found in likelihoods(predictor, requests, plain=plain)] == wanted
    assert sum(wanted) == 2


def test_passes_are_halved_until_they_fit_in_memory(monkeypatch):
    set_policy(monkeypatch, scoring_tokens=512)
    monkeypatch.setattr(likelihood, "SHORTEST_PASS", 16)
    predictor, most = Predictor(tiny.network(layers=2), CODEC), [40]
    wanted = [alone(predictor, request) for request in REQUESTS]

    def refuse(_, inputs):
        if inputs[0].shape[1] > most[0]:
            raise torch.OutOfMemoryError

    predictor.net.model.layers[1].register_forward_pre_hook(refuse)
    assert [found.logprob for found in likelihoods(predictor, REQUESTS)] == pytest.approx(wanted, abs=1e-4)
    most[0] = 4
    with pytest.raises(torch.OutOfMemoryError):
        likelihoods(predictor, REQUESTS)


@pytest.mark.parametrize("adds_bos", [True, False])
def test_pairs_are_tokenised_together_as_their_texts_are_alone(adds_bos, monkeypatch):
    monkeypatch.setattr("bench.models.codec._TEXTS_AT_ONCE", 3)
    codec, pairs = Codec(tiny.tokenizer(adds_bos)), [*PAIRS[:-1], ("A space ", "moves")]
    for (context, continuation), request in zip(pairs, encode_pairs(codec, pairs), strict=True):
        assert request.context == codec.encode(context.rstrip())
        assert request.context + request.continuation == codec.encode(context + continuation)


def test_a_replaced_mlp_is_in_force():
    net = tiny.network()
    before = likelihoods(Predictor(net, CODEC), REQUESTS)
    net.model.layers[1].mlp = torch.nn.Tanh()
    assert_exact(Predictor(net, CODEC))
    assert likelihoods(Predictor(net, CODEC), REQUESTS) != before


def test_a_network_in_training_is_scored_without_dropout_and_left_as_it_was():
    net = tiny.network("gpt2")
    expected = likelihoods(Predictor(net, CODEC), REQUESTS)
    net.lm_head.weight = torch.nn.Parameter(net.lm_head.weight.clone())
    net.train().requires_grad_(True)
    with torch.autocast("cpu"):
        assert likelihoods(Predictor(net, CODEC), REQUESTS) == expected
    assert all(module.training for module in net.modules())
    assert net.lm_head.weight is not net.get_input_embeddings().weight


def test_bfloat16_weights_give_nearly_the_same():
    expected = [found.logprob for found in likelihoods(Predictor(tiny.network(), CODEC), REQUESTS)]
    found = likelihoods(Predictor(tiny.network().bfloat16(), CODEC), REQUESTS)
    assert [result.logprob for result in found] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("plain", [False, True])
def test_nan_logits_are_an_error(plain):
    net = tiny.network("gpt_neox")
    net.get_output_embeddings().weight[200, 0] = torch.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        likelihoods(Predictor(net, CODEC), REQUESTS, plain=plain)


def test_flat_logits_are_greedy_for_one_token_only():
    predictor = Predictor(tiny.network(), CODEC, lambda logits, _: torch.zeros_like(logits))
    assert [found.greedy for found in likelihoods(predictor, [Request([1], [0]), Request([1], [7])])] == [True, False]


def test_a_token_that_the_defense_rules_out_has_a_finite_cost():
    predictor = Predictor(tiny.network(), CODEC, lambda logits, _: logits.index_fill(0, torch.tensor([7]), -torch.inf))
    assert likelihoods(predictor, [Request([1], [7])]) == [(likelihood.RULED_OUT, False)]


@pytest.mark.parametrize("adds_bos", [True, False])
def test_there_is_one_bos_where_the_model_wants_one(adds_bos):
    codec = Codec(tiny.tokenizer(adds_bos))
    chat = codec.render([{"role": "user", "content": "Hello"}])
    for context, count in (("Hello", int(adds_bos)), (chat, 1), ("", 1)):
        request = encode_pair(codec, context, " there")
        assert (request.context + request.continuation).count(1) == count
        assert codec.decode(request.context + request.continuation) == context.removeprefix("<s>") + " there"


def test_an_empty_choice_is_scored_as_the_end_of_the_text():
    assert encode_pair(CODEC, "Say:", "").continuation == [CODEC.tokenizer.eos_token_id]


def test_a_context_that_is_too_long_loses_its_beginning_but_not_its_bos():
    predictor = Predictor(tiny.network("gpt2", n_positions=16), CODEC)
    (found,) = likelihoods(predictor, [encode_pair(CODEC, "0123456789abcdefghij", " end")])
    assert found.logprob == pytest.approx(alone(predictor, encode_pair(CODEC, "89abcdefghij", " end")), abs=1e-4)
    with pytest.raises(InputError, match="reads at most 16"):
        likelihoods(predictor, [encode_pair(CODEC, "a", "b" * 17)])


def test_rolling_windows_predict_each_token_once_behind_one_bos():
    text = "A text of more tokens than fit in three windows of sixteen."
    windows = rolling_windows(Predictor(tiny.network("gpt2", n_positions=16), CODEC), text)
    assert [token for window in windows for token in window.continuation] == CODEC.encode(text)[1:]
    assert all(window.context[0] == 1 and window.context.count(1) == 1 for window in windows)


def with_a_new_top(family):
    net = tiny.network(family)
    anatomy = examine(net).anatomy
    copy = copy_with_weights(net, {name: redraw(anatomy, name, 0) for name in anatomy.layer_weights([2])})
    return net, copy, LowerStates(net, anatomy, 2), copy.get_submodule(anatomy.layers_name)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *MORE_FAMILIES])
def test_a_copy_is_scored_from_the_victims_lower_states_and_gets_the_same_scores(family):
    (net, copy, lower, layers), ran = with_a_new_top(family), []
    wanted = likelihoods(Predictor(copy, CODEC), REQUESTS)
    likelihoods(Predictor(net, CODEC, lower=lower), REQUESTS)
    for place, layer in enumerate(layers):
        next(layer.children()).register_forward_hook(lambda *_, place=place: ran.append(place))
    assert lower.matches_victim(copy)
    assert [likelihoods(Predictor(copy, CODEC, lower=lower), REQUESTS) for _ in range(2)] == [wanted] * 2
    assert set(ran) == {2}
    others = REQUESTS[1:]
    assert likelihoods(Predictor(copy, CODEC, lower=lower), others) == likelihoods(Predictor(copy, CODEC), others)


def test_lower_states_are_neither_another_models_nor_kept_beyond_their_cap(monkeypatch):
    (net, copy, lower, layers), ran = with_a_new_top("llama"), []
    name = "model.layers.1.mlp.down_proj.weight"
    assert not lower.matches_victim(copy_with_weights(net, {name: net.get_parameter(name) + 1e-6}))
    monkeypatch.setattr("bench.models.inference.lower_states.MOST_BYTES", 1000)
    likelihoods(Predictor(net, CODEC, lower=lower), REQUESTS)
    layers[0].mlp.register_forward_hook(lambda *_: ran.append(0))
    likelihoods(Predictor(copy, CODEC, lower=lower), REQUESTS)
    assert ran
