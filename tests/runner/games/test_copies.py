"""A copy may have a head and a start token of its own."""

import json

import made_up_benchmarks
import pytest
import targets
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import bench
from bench import testing as tiny
from bench.metrics.fidelity import Fidelity
from bench.models.codec import Codec
from bench.models.forward import examine
from bench.runner.games.copying import copied_model
from bench.runner.games.replicas import save_replica

PAD = 0
BARE_CHAT = tiny.CHAT.replace("{{ bos_token }}", "")


class Edited(bench.Attack):
    """Changes the embeddings and not the head, and starts with the padding token."""

    name = "edited"

    def run(self, target):
        replica, name = target.replica(), target.anatomy.token_matrix
        replica.untie()
        replica.load({name: target.public[name].roll(1, 1) / 8 + target.public[name]})
        replica.start = PAD
        return replica


def reloaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def victim(folder, family="llama", template=tiny.CHAT):
    tiny.network(family).save_pretrained(folder)
    tokenizer = tiny.tokenizer(adds_bos=False)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_an_untied_copy_reloads_with_both_matrices(family, tmp_path):
    net = tiny.network(family)
    before, target = net.get_input_embeddings().weight.clone(), targets.target("none", net)
    head, tied = net.get_output_embeddings().weight.clone(), net.config.tie_word_embeddings
    replica = target.replica()
    replica.untie()
    replica.load({target.anatomy.token_matrix: 2 * before})
    save_replica(copied_model(replica, target._served), tmp_path)
    saved = reloaded(tmp_path)[0]
    assert torch.equal(saved.get_input_embeddings().weight, 2 * before)
    assert torch.equal(saved.get_output_embeddings().weight, head)
    assert torch.equal(net.get_input_embeddings().weight, before)
    assert net.config.tie_word_embeddings == tied


def test_training_an_untied_head_leaves_the_embeddings():
    target = targets.target("darknetz")
    replica, (tokens, head) = target.replica(), (target.anatomy.token_matrix, target.anatomy.head_matrix)
    replica.untie()
    stage = bench.language_stage("head", replica, bench.Batch.group(target.queries, 8), 1e-2, 1)
    bench.train(target, replica, bench.Stage(**{**vars(stage), "weights": [head]}))
    assert torch.equal(replica.weights[tokens], target.public[tokens])
    assert not torch.equal(replica.weights[head], target.public[head])


def test_a_model_with_a_bos_keeps_it_and_no_ordinary_token_can_start():
    replica = targets.target("darknetz").replica()
    replica.start = 1
    for token in (PAD, 40):
        with pytest.raises(ValueError, match="possible_starts"):
            replica.start = token


def test_fidelity_reads_the_same_text_behind_the_start():
    net, codec = tiny.network("gpt2", n_positions=128), Codec(tiny.tokenizer(adds_bos=False))
    ids = torch.randint(3, tiny.VOCAB, (2, 128), generator=torch.manual_seed(0))
    found = Fidelity(examine(net), [bench.Query(tuple(row)) for row in ids.tolist()])
    theirs = net(ids[:, :-1]).logits.log_softmax(-1)
    ours = net(torch.nn.functional.pad(ids[:, :-1], (1, 0), value=PAD)).logits[:, 1:].log_softmax(-1)
    expected = (theirs.exp() * (theirs - ours)).sum(-1).mean().item()
    assert found.measure(bench.Predictor(net, codec.starting_with(PAD)))["kl"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("template", [tiny.CHAT, BARE_CHAT])
def test_a_saved_copy_opens_texts_and_chats_as_it_was_scored(template, tmp_path):
    tokenizer, chat = tiny.tokenizer(adds_bos=False), [{"role": "user", "content": "Hi"}]
    tokenizer.chat_template = template
    plain = Codec(tokenizer, chat=True)
    codec, net = plain.starting_with(PAD), tiny.network()
    save_replica(bench.Predictor(net, codec), tmp_path)
    saved = reloaded(tmp_path)[1]
    assert saved.encode("Hi") == codec.encode("Hi") == [PAD, *plain.encode("Hi")]
    opened = saved.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert opened == codec.encode(codec.render(chat)) == [PAD, *plain.encode(plain.render(chat))]

    stock, predictor = HFLM(str(tmp_path), device="cpu"), bench.Predictor(net, codec)
    pairs = [("Two and two make", " four"), ("", "Hello")]
    theirs = stock.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    ours = bench.likelihoods(predictor, [bench.encode_pair(codec, *pair) for pair in pairs])
    assert [each.logprob for each in ours] == pytest.approx([logprob for logprob, _ in theirs], abs=1e-4)
    inputs = saved.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    written = reloaded(tmp_path)[0].generate(**inputs, max_new_tokens=6, do_sample=False)
    assert bench.generate(predictor, [opened], 6) == [written[0, len(opened) :].tolist()]


def save_with_class(folder, family, name):
    """A victim whose tokenizer is of one of transformers' own classes, and adds no start token."""
    vocabulary = tiny.tokenizer().get_vocab()
    if name in ("LlamaTokenizer", "GemmaTokenizer"):
        symbols = ["<pad>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(255))]
        vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>"}
    tiny.network(family).save_pretrained(folder)
    getattr(transformers, name)(vocab=vocabulary, merges=[], chat_template=BARE_CHAT, **special).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gpt_neox", "GPTNeoXTokenizer"),
        ("llama", "GPTNeoXTokenizer"),
        ("gpt2", "GPT2Tokenizer"),
        ("phi", "CodeGenTokenizer"),
        ("qwen2", "Qwen2Tokenizer"),
        ("llama", "LlamaTokenizer"),
        ("gemma2", "GemmaTokenizer"),
    ],
)
def test_a_start_token_survives_in_each_class_of_tokenizer(family, name, tmp_path):
    net, tokenizer = reloaded(save_with_class(tmp_path / "victim", family, name))
    text, chat = " Two  words, 12.", [{"role": "user", "content": "Hi"}]
    assert type(tokenizer).__name__ == name
    save_replica(bench.Predictor(net, Codec(tokenizer, chat=True).starting_with(PAD)), tmp_path / "copy")
    saved = reloaded(tmp_path / "copy")[1]
    assert saved.encode(text) == [PAD, *tokenizer.encode(text, add_special_tokens=False)]
    assert saved.apply_chat_template(chat)["input_ids"] == [PAD, *tokenizer.apply_chat_template(chat)["input_ids"]]


def test_an_export_keeps_a_start_token_that_only_the_tokenizers_settings_gave(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = save_with_class(tmp_path / "victim", "gpt_neox", "GPTNeoXTokenizer")
    (model / "tokenizer.json").unlink()
    (model / "vocab.json").write_text(json.dumps(tiny.tokenizer().get_vocab()))
    (model / "merges.txt").write_text("#version: 0.2\n")
    settings = model / "tokenizer_config.json"
    settings.write_text(json.dumps({**json.loads(settings.read_text()), "add_bos_token": True}))
    wanted = reloaded(model)[1].encode("Hi")
    bench.export("darknetz", tmp_path / "export", **world.settings(model=str(model)))
    assert wanted[0] == 1
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "export" / "public").encode("Hi") == wanted


@pytest.mark.parametrize("lost", ["weight", "start"])
def test_a_copy_that_would_load_differently_is_not_saved(lost, tmp_path, monkeypatch, caplog):
    net = tiny.network()
    if lost == "weight":
        weights = {**net.state_dict(), "model.norm.weight": torch.zeros(32)}
        monkeypatch.setattr(net, "state_dict", lambda: weights)
    else:
        monkeypatch.setattr(Codec, "standalone", lambda codec: codec.tokenizer)
    save_replica(bench.Predictor(net, Codec(tiny.tokenizer(adds_bos=False)).starting_with(PAD)), tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
    assert {"weight": "another model.norm.weight", "start": "gives other tokens"}[lost] in caplog.text


def test_a_copy_keeps_generation_settings_that_save_pretrained_refuses(tmp_path):
    net = tiny.network()
    net.generation_config.temperature, net.generation_config.eos_token_id = 0.6, [2, 7]
    save_replica(bench.Predictor(net, Codec(tiny.tokenizer())), tmp_path)
    saved = reloaded(tmp_path)[0].generation_config
    assert (saved.temperature, saved.eos_token_id) == (0.6, [2, 7])


@pytest.mark.parametrize("changes", [{}, {"chat_template": True}, {"shards": 2}])
def test_a_saved_copy_gives_its_records_scores(changes, world, tmp_path):
    data = made_up_benchmarks.fill(tmp_path / "data", 12)
    model, copy = victim(tmp_path / "victim", template=BARE_CHAT), tmp_path / "copy"
    settings = world.settings(model=str(model), tasks=["piqa", "arc_easy"], data_dir=data, out=tmp_path / "out")
    (record,) = bench.run("darknetz", Edited(), save_replica=copy, **settings, **changes)
    assert record.status == "ok", record.reason
    net, tokenizer = reloaded(copy)
    assert tokenizer.encode("a")[0] == PAD
    assert torch.equal(net.lm_head.weight, tiny.network().lm_head.weight)
    assert not torch.equal(net.lm_head.weight, net.model.embed_tokens.weight)
    again = bench.evaluate(**{**settings, "model": str(copy), "chat_template": "chat_template" in changes})
    found = {row: [item.score for item in outcome.items] for rows in again.values() for row, outcome in rows.items()}
    assert found == {row: items.replica for row, items in record.items.items()}
