from dataclasses import replace

import pytest
import torch
from scipy import stats

from bench import testing as tiny
from bench.models import device_policy
from bench.models.codec import Codec
from bench.models.inference import generation
from bench.models.inference.generation import generate
from bench.models.inference.predictor import Predictor, prefix_keys
from bench.models.inference.sampling import Sampler

CODEC = Codec(tiny.tokenizer())
TEXTS = ["a", "Shared shots. One", "Shared shots. Two, and then more", "Shared shots.", "b" * 40, "a", "Why not?"]
PROMPTS = [CODEC.encode(text) for text in TEXTS]


@pytest.fixture(autouse=True)
def _short_passes(monkeypatch):
    monkeypatch.setattr(device_policy, "CPU", replace(device_policy.CPU, scoring_tokens=11))


def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(device_policy, "CPU", replace(device_policy.GPU, scoring_tokens=100))


def uncached(predictor, prompt, length):
    ids = list(prompt)
    for _ in range(length):
        logits = predictor.net(torch.tensor([ids])).logits[:, -1]
        token = int(predictor.serve(logits, prefix_keys(ids)[-1:]).argmax())
        if token == 2:
            break
        ids.append(token)
    return ids[len(prompt) :]


def scripted(tokens):
    """A predictor that writes `tokens`, whatever the network says."""
    script = iter(tokens)
    return Predictor(tiny.network(), CODEC, lambda logits, _: torch.eye(len(logits))[next(script)])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_cache_changes_nothing(family, monkeypatch):
    predictor = Predictor(tiny.network(family, layers=2), CODEC)
    wanted = [uncached(predictor, prompt, 8) for prompt in PROMPTS]
    assert generate(predictor, PROMPTS, 8, batch_size=4) == wanted
    as_on_a_gpu(monkeypatch)
    assert generate(predictor, PROMPTS, 8) == wanted


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_batch_size_and_padding_side_change_nothing(family, side):
    predictor = Predictor(tiny.network(family, layers=2), Codec(tiny.tokenizer(padding_side=side)))
    prompts = PROMPTS + [CODEC.encode("mixed " * n) for n in range(1, 11)]
    # A stop string from the model's own output makes rows leave their batch at different steps.
    stop = [CODEC.decode(new[3:4]) for new in generate(predictor, prompts[:3], 4)]
    one, three, sixteen = (generate(predictor, prompts, 10, stop=stop, batch_size=size) for size in (1, 3, 16))
    assert one == three == sixteen
    assert len({len(new) for new in one}) > 1


def test_the_transform_is_in_force_at_every_step():
    net = tiny.network(layers=2)
    served = Predictor(net, CODEC, lambda logits, g: logits + 3 * torch.randn(logits.shape, generator=g), stream=5)
    found = generate(served, PROMPTS, 6, batch_size=3)
    assert found == [uncached(served, prompt, 6) for prompt in PROMPTS]
    assert found != generate(Predictor(net, CODEC), PROMPTS, 6)


def test_a_row_ends_at_a_stop_string_an_eos_or_the_length():
    tokens = CODEC.encode("ab\n\ncd")[1:]
    assert generate(scripted(tokens), [[1]], 9, stop=["", "\n\n"]) == [tokens[:4]]
    assert generate(scripted([*tokens[:2], 2, *tokens]), [[1]], 9) == [tokens[:2]]
    assert generate(scripted([tokens[0], 1, *tokens]), [[1]], 9, stop=["<s>"]) == [tokens[:1]]
    assert generate(scripted(tokens), [[1]], 3) == [tokens[:3]]
    assert generate(scripted(tokens), [[1]], 0) == [[]]


def test_every_eos_of_the_generation_config_ends_a_row():
    predictor = scripted([50, 60, 70])
    predictor.net.generation_config.eos_token_id = [2, 60]
    assert generate(predictor, [[1]], 3) == [[50]]


def test_sampling_follows_the_generator_alone():
    predictor, state = Predictor(tiny.network(layers=1), CODEC), torch.get_rng_state()

    def sample(seed, size):
        generator = torch.Generator().manual_seed(seed)
        return generate(predictor, PROMPTS, 6, temperature=1.0, generator=generator, batch_size=size)

    first = sample(0, 1)
    assert first == sample(0, 16) != sample(1, 16)
    assert first[0] != first[5], "equal prompts draw apart"
    assert torch.equal(state, torch.get_rng_state())


def test_sampling_has_the_odds_that_the_temperature_gives():
    odds = torch.full((tiny.VOCAB,), -torch.inf).index_copy(0, torch.tensor([10, 11]), torch.tensor([1.0, 2.0]).log())
    drawn = generate(Predictor(tiny.network(layers=1), CODEC, lambda *_: odds), [[1]] * 16, 40, temperature=0.5)
    assert sum(new.count(11) for new in drawn) / 640 == pytest.approx(0.8, abs=0.05)


def test_every_token_is_sampled_by_its_probability_and_steps_are_independent():
    logits, count = torch.linspace(-2, 1, 11), 2000
    sampler = Sampler(range(count), 0.7, torch.device("cpu"))
    steps = torch.stack([sampler.choose(logits.expand(count, -1), torch.arange(count)) for _ in range(34)])
    odds = (logits.double() / 0.7).softmax(-1)
    assert stats.chisquare(steps.flatten().bincount(), odds * steps.numel()).pvalue > 1e-6
    for later in (1, 32):
        assert stats.binomtest(int((steps[0] == steps[later]).sum()), count, float(odds @ odds)).pvalue > 1e-6


def test_a_gpu_samples_the_cpus_texts_in_few_passes(monkeypatch):
    predictor, passes = Predictor(tiny.network(layers=1), CODEC), []
    predictor.net.generation_config.eos_token_id = list(range(2, 20))
    prompts = [[1, *range(30, 30 + n % 3)] for n in range(30)]

    def sample():
        return generate(predictor, prompts, 40, temperature=1.0, generator=torch.Generator().manual_seed(0))

    wanted = sample()
    assert len(set(map(len, wanted))) > 5, "rows end at different steps"
    as_on_a_gpu(monkeypatch)
    predictor.net.register_forward_pre_hook(lambda *_: passes.append(1))
    assert sample() == wanted
    assert len(passes) <= 40


def test_a_batch_that_runs_out_of_memory_is_halved_and_begun_again():
    predictor = Predictor(tiny.network(layers=1), CODEC, lambda x, g: x + torch.randn(x.shape, generator=g))
    wanted = generate(predictor, PROMPTS, 4, temperature=1.0)

    def refuse(_, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    predictor.net.register_forward_pre_hook(refuse)
    assert generate(predictor, PROMPTS, 4, temperature=1.0) == wanted


def test_a_long_prompt_loses_its_beginning_but_not_its_bos():
    predictor = Predictor(tiny.network("gpt2", n_positions=16), CODEC)
    prompt = CODEC.encode("0123456789abcdefghij")
    assert generate(predictor, [prompt], 6) == [uncached(predictor, [1, *prompt[-9:]], 6)]
    assert generate(predictor, [prompt], 16) == [uncached(predictor, [1, *prompt[-7:]], 8)]


def test_a_batch_is_split_when_its_cache_would_be_large(monkeypatch):
    predictor, sizes = Predictor(tiny.network(), CODEC), []
    expected = generate(predictor, PROMPTS, 4)
    monkeypatch.setattr(generation, "_max_cached_tokens", lambda _: 80)
    predictor.net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    assert generate(predictor, PROMPTS, 4) == expected
    assert 1 < max(sizes) < len(PROMPTS)


def test_nan_logits_are_an_error():
    net = tiny.network()
    net.model.norm.weight[0] = torch.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        generate(Predictor(net, CODEC), PROMPTS, 2)


def test_progress_ends_at_the_number_of_prompts():
    seen = []
    generate(Predictor(tiny.network(layers=1), CODEC), PROMPTS, 2, batch_size=3, advance=lambda *n: seen.append(n))
    assert seen == sorted(seen)
    assert seen[-1] == (7, 7)
