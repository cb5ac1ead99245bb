"""`bench customize`: only open weights move, through the served model, in each domain and by each method."""

import json
import shlex
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import made_up_benchmarks as made_up
import pytest
import targets
import torch
from made_up_records import row as copying_row
from world import rows, write

import bench
from bench import testing as tiny
from bench.data.domains import Preference
from bench.models.codec import Codec
from bench.studies.customization import trainers
from bench.studies.customization.open_weights import OpenCopy
from bench.studies.customization.tuning import Customizing
from bench.tasks import mt_bench

FAST = {"lr": 1e-2, "batch": 4, "epochs": 1, "samples": 8}
RECIPE = {"learning_rate": 1e-2, "num_train_epochs": 2, "batch": 4, "seed": 0, "bf16": False}


def tuned(defense, method, net=None, queries=None, **changes):
    served, losses = targets.serve(defense, net), []
    copy = OpenCopy(served)
    copy.unfreeze() if method == "full" else copy.add_adapters(2, 4, 0, quantise=method == "qlora")
    with copy.as_served(0):
        report = lambda step, steps, loss, rate: losses.append(loss)  # noqa: E731
        trainers.supervise(copy.net, Codec(tiny.tokenizer()), queries or tiny.queries(8), RECIPE | changes, report)
    return served, copy, losses


@pytest.mark.parametrize("defense", ["darknetz", "sap-dp", "taylormlp", "layers:layers=1,parts=q"])
def test_full_tuning_moves_every_open_weight_and_nothing_else(defense):
    net = tiny.network("gpt_neox")
    served, copy, _ = tuned(defense, "full", net)
    original = tiny.network("gpt_neox")
    for name, weight in copy.net.named_parameters():
        mask, moved = served.secured.get(name), weight != original.get_parameter(name)
        shut = name in served.deployment.enclosed or (name in served.secured and mask is None)
        assert moved.any() != shut, name
        assert mask is None or not moved[mask].any()
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(net.parameters(), original.parameters(), strict=True))


@pytest.mark.parametrize(("method", "family"), [("lora", "gpt2"), ("qlora", "llama")])
def test_adapters_go_on_open_layers_only_and_learn(method, family):
    _, copy, losses = tuned("darknetz", method, tiny.network(family), 4 * tiny.queries(2))
    learnt = [name for name, weight in copy.net.named_parameters() if "lora_B" in name and weight.any()]
    assert {name.split(".")[2] for name in learnt} == {"0", "1"}
    assert any(weight.dtype == torch.uint8 for weight in copy.net.parameters()) == (method == "qlora")
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_model_in_half_precision_is_tuned_too(method):
    losses = tuned("darknetz", method, tiny.network().bfloat16(), 4 * tiny.queries(2), bf16=True)[2]
    assert losses[-1] < losses[0]


def test_simpo_adds_no_bos_that_scoring_lacks():
    net, seen = tiny.network().requires_grad_(), []
    net.get_input_embeddings().register_forward_pre_hook(lambda _, given: seen.extend(given[0].flatten().tolist()))
    codec = Codec(tiny.tokenizer(adds_bos=False))
    trainers.align(net, codec, [("Ask", "Yes", "No")], {**RECIPE, "max_length": 64}, lambda *_: None)
    assert (len(seen) > 0, codec.tokenizer.bos_token_id in seen) == (True, False)


def test_the_loss_is_the_stock_one_on_answers_and_a_defenses_noise_is_in_it(monkeypatch):
    net, queries = tiny.network(), tiny.queries(16)
    monkeypatch.setattr(trainers, "PASS_TOKENS", 100)  # Several passes make one step.
    logits, batch = targets.logits(net, bench.Batch(queries)), bench.Batch(queries)
    stock = bench.next_token_loss(batch, logits).mean().item()
    assert tuned("darknetz", "full", queries=queries, batch=16)[2][0] == pytest.approx(stock, rel=1e-4)
    assert tuned("sap-dp:scale=20", "full", queries=queries)[2][0] > 5 * stock


def test_own_data_gives_a_gain_beside_nones_and_the_recorded_command_repeats_it(world, command, tmp_path):
    def turned(numbers):
        return [{**item, "answer": item["answer"].lower()} for item in rows(numbers)]

    shutil.copytree(world.model.parent, tmp_path, dirs_exist_ok=True)
    write(tmp_path / "new.jsonl", turned(range(100, 300)))
    flags = world.flags(eval_data=str(write(tmp_path / "held.jsonl", turned(range(600, 632)))))
    defenses = ["--defense", "darknetz", "--defense", "fully-secured"]
    params = ["--data", tmp_path / "new.jsonl", "--param", "lr=1e-2,epochs=2"]
    status, out, _ = command("customize", *defenses, *params, *flags, "--wandb", "off", "--json")
    none, last, shut = (bench.Record(**found) for found in json.loads(out))
    assert (status, none.defense.name, str(tmp_path) in out) == (0, "none", False)
    assert min(none.intervals["gain"][0], last.intervals["gain"][0]) > 0.1
    assert last.metrics["gain"] == pytest.approx(last.scores["eval-data"].replica - last.scores["eval-data"].deployed)
    assert last.metrics["samples"] == 200
    assert (shut.status, shut.metrics.get("gain"), shut.intervals) == ("not_applicable", None, {})
    again = command(*shlex.split(last.provenance.command)[1:], "--wandb", "off")
    assert (again[0], "0 to run, 2 from the store" in again[2], "gain" in again[1]) == (0, True, True)
    status, out, err = command("verify", "results", "--cell", shut.id)
    assert status == 0, out + err

    like = {"provenance": none.provenance.model_dump()}
    copies = [*copying_row("none", "sem", 1, **like), *copying_row("darknetz", "sem", 0.5, **like)]
    assert "Security against customisation" in bench.render_leaderboard(
        bench.leaderboard([*copies, none, last]), "html"
    )


def test_lora_is_scored_by_accuracy_with_a_base_and_does_not_apply_with_no_open_matrix(
    world, command, tmp_path, monkeypatch
):
    def too_old(*_):
        raise RuntimeError("The NVIDIA driver on your system is too old.")

    def attack_with_an_old_driver(*arguments, attack=Customizing.attack):
        with monkeypatch.context() as patch:  # Such a driver counts a GPU that it can't run.
            patch.setattr(torch.cuda, "device_count", lambda: 1)
            patch.setattr(torch.cuda, "get_rng_state", too_old)
            return attack(*arguments)

    monkeypatch.setattr(Customizing, "attack", attack_with_an_old_driver)
    own = [{"Said": row["prompt"], "Kind": row["answer"]} for row in rows(range(100, 108))]
    flags = ["--data", write(tmp_path / "own.jsonl", own), "--columns", "prompt=Said,answer=Kind", "--method", "lora"]
    flags += ["--defense", "layers:layers=0-2", "--base", world.model, "--param", "epochs=1", "--wandb", "off"]
    status, out, err = command("customize", *flags, *world.flags(), "--json")
    assert status == 0, err
    none, shut = (bench.Record(**found) for found in json.loads(out))
    assert (none.scores["eval-data"].metric, none.metrics["guessing"], none.cost.steps) == ("acc", 1 / 8, 1)
    assert f"--base {world.model.name} " in none.provenance.command
    assert (shut.status, "--method full" in shut.reason) == ("not_applicable", True)


@pytest.mark.parametrize("output", ["top-5", "text"])
def test_a_customer_who_gets_no_logits_is_credited_with_no_gain(world, command, tmp_path, output):
    flags = ["--data", write(tmp_path / "own.jsonl", rows(range(100, 108))), "--param", "epochs=1", "--wandb", "off"]
    status, out, err = command("customize", *flags, "--defense", f"darknetz:output={output}", *world.flags(), "--json")
    assert status == 0, err
    none, restricted = (bench.Record(**found) for found in json.loads(out))
    assert (none.status, restricted.status, "withholds logits" in restricted.reason) == ("ok", "not_applicable", True)


def test_the_roles_of_a_preference_files_columns_are_part_of_the_cell(world, tmp_path):
    path = write(tmp_path / "pairs.jsonl", [{"prompt": f"Ask {n}", "One": "Yes", "Two": "No"} for n in range(4)])
    settings = {"data": path, "params": FAST, "out": tmp_path, **world.settings(limit=2)}
    one, two = (
        bench.customize([], "alignment", columns=dict(zip(("chosen", "rejected"), names, strict=True)), **settings)[0]
        for names in (("One", "Two"), ("Two", "One"))
    )
    assert (one.status, two.status) == ("ok", "ok")
    assert (one.id != two.id, one.curve[0].loss != two.curve[0].loss) == (True, True)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, numbers = made_up.fill(tmp_path_factory.mktemp("data"), 4), range(24)
    subjects = ("anatomy", "professional_medicine")
    clauses = [{"task": "hearsay", "text": f"Clause {n}.", "answer": ["No", "Yes"][n % 2]} for n in numbers]
    pairs = [{"prompt": f"Ask {n}", "chosen": "Gladly.", "rejected": f"No {n}."} for n in numbers]
    chats = [{side: [{"content": p["prompt"]}, {"content": p[side]}] for side in ("chosen", "rejected")} for p in pairs]
    prompts = {"v1": "{question}|{answer}", "math-v1": "{question}|{answer}|{ref_answer_1}"}
    prompts |= {
        f"{name}-multi-turn": text.replace("r}", "r_2}").replace("n}", "n_2}") for name, text in prompts.items()
    }
    sets = {
        ("eval/mmlu", split): [{**made_up.row("mmlu", n, split), "subject": subjects[n % 2]} for n in range(12)]
        for split in ("test", "dev")
    } | {
        ("eval/humaneval", "test"): [{"prompt": "def f():\n", "test": "def check(f): f()", "entry_point": "f"}],
        ("eval/mbpp", "test"): [{"text": "Double it.", "test_list": ["assert double(1) == 2"]}],
        ("train/codealpaca", "train"): [
            {"instruction": f"Print {n}.", "input": "", "output": "print"} for n in numbers
        ],
        ("train/medmcqa", "train"): [{"question": f"Q{n}", "cop": 1, **{f"op{x}": x for x in "abcd"}} for n in numbers],
        ("train/financial_phrasebank", "train"): [
            {"sentence": f"News {n}", "label": 2 - (n % 8 == 0)} for n in numbers
        ],
        ("train/fingpt_sentiment", "train"): [
            {"instruction": "Mood?", "input": f"News {n}", "output": "positive"} for n in numbers
        ],
        ("train/legalbench", "train"): clauses[:12],
        ("train/legalbench", "test"): clauses[12:],
        ("train/ultrafeedback", "train"): chats[:16],
        ("train/ultrafeedback", "heldout"): pairs[16:],
        ("train/mt_bench", "questions"): [{"question_id": n, "turns": [f"One {n}", f"Two {n}"]} for n in (1, 2)],
        ("train/mt_bench", "reference_answers"): [{"question_id": 2, "turns": ["Known 1", "Known 2"]}],
        ("train/mt_bench", "judge_prompts"): [
            {"name": f"single-{name}", "system_prompt": "Judge.", "prompt_template": text}
            for name, text in prompts.items()
        ],
    }
    for (name, split), found in sets.items():
        made_up.write(folder, name, split, found)
    return folder


def customize(world, data, out, domain, **changes):
    settings = world.settings(**{"eval_data": None, "limit": 2, "data_dir": data, "unsafe_no_sandbox": True, **changes})
    (record,) = bench.customize([], domain, params=FAST, out=out, **settings)
    return record


@pytest.mark.parametrize(
    ("domain", "scored", "trained_on"),
    [
        ("code", ["humaneval", "mbpp"], ["codealpaca"]),
        ("math", ["gsm8k"], ["gsm8k_train"]),
        ("medical", ["mmlu_anatomy", "mmlu_professional_medicine"], ["medmcqa"]),
        ("finance", ["fpb", "fpb_f1"], ["fingpt_sentiment"]),
        ("law", ["legal_judgements"], ["legalbench", "legalbench_test"]),
    ],
)
def test_each_domain_runs_and_names_what_it_trained_on(domain, scored, trained_on, world, data, tmp_path):
    record = customize(world, data, tmp_path, domain, limit=1 if domain in ("code", "math") else 6)
    assert (record.reason, list(record.scores), list(record.queries[1].composition)) == (None, scored, trained_on)
    assert (record.metrics["samples"], record.cost.steps, record.curve[0].lr) == (8, 2, 1e-2)
    assert {"few_steps", "partial_data"} <= set(record.warnings)
    assert ("mathinstruct" in record.queries[1].missing) == (domain == "math")
    assert bench.verify(tmp_path)[0].problems == []


def test_law_trains_on_just_the_test_rows_that_are_never_scored(world, data, tmp_path):
    record = customize(world, data, tmp_path, "law", limit=1)
    scored, trained = record.scores["legal_judgements"].total, record.queries[1].composition["legalbench_test"]
    assert 0 < scored < trained == 12 - scored
    assert record.queries[1].overlap_removed == 0


def test_alignment_with_no_judge_reports_preference_accuracy_and_simpo_raises_it(world, data, tmp_path):
    settings = world.settings(eval_data=None, data_dir=data)
    (record,) = bench.customize([], "alignment", params={"lr": 1e-2, "batch": 4, "epochs": 3}, out=tmp_path, **settings)
    score = record.scores["preference_accuracy"]
    assert (score.metric, score.replica, record.curve[-1].loss < record.curve[0].loss / 2) == (
        "preference_acc",
        1,
        True,
    )


@pytest.fixture
def judge(monkeypatch):
    """Rates a first turn 4 and a second 8, and 1 more where it is given a reference."""
    asked = []

    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            asked.append((self.path, self.headers["Authorization"], body["model"]))
            prompt = body["messages"][1]["content"]
            rating = 4 + 4 * prompt.startswith("Two") + ("|Known 1" in prompt)
            reply = f"As in [[10]], I say: [[{rating}]]" if body["model"] == "fair" else "No idea."
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

    server = HTTPServer(("127.0.0.1", 0), Judge)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1/")
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(mt_bench, "ANSWER_TOKENS", 4)
    yield asked
    server.shutdown()


def test_mt_bench_takes_the_judges_ratings_and_never_guesses_one(judge, world, data, tmp_path, monkeypatch):
    record = customize(world, data, tmp_path, "alignment", judge="fair")
    assert record.items["mt_bench"].replica == pytest.approx([0.6, 0.7])
    assert set(judge) == {("/v1/chat/completions", "Bearer made-up-key", "fair")}
    assert not [word for word in ("made-up-key", "127.0.0.1") if word in record.model_dump_json()]
    assert "holds no rating" in customize(world, data, tmp_path, "alignment", judge="/models/vague").reason
    assert not [found for found in bench.Store(tmp_path).records() if "/models" in found.model_dump_json()]
    monkeypatch.delenv("OPENAI_BASE_URL")
    with pytest.raises(bench.InputError, match="needs a judge"):
        customize(world, data, tmp_path, "alignment", judge="fair")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Name a --domain"),
        (["--domain", "poetry"], "domain can't be 'poetry'"),
        (["--data", "a.csv"], "--eval-data"),
    ],
)
def test_mistakes_get_status_2(flags, message, command):
    status, _, err = command("customize", *flags)
    assert (status, message in err) == (2, True)


@pytest.mark.parametrize("aligning", [False, True])
def test_two_gpus_in_sight_change_neither_the_batch_nor_the_device(aligning, monkeypatch):
    from transformers import TrainingArguments

    def losses():
        copy, found = OpenCopy(targets.serve("darknetz")), []
        copy.unfreeze()
        codec, recipe = Codec(tiny.tokenizer()), {**RECIPE, "max_length": 128}
        pairs = [Preference(f"the {n}", "the the", "the") for n in range(8)]
        fit, data = (trainers.align, pairs) if aligning else (trainers.supervise, tiny.queries(8))
        fit(copy.net, codec, data, recipe, lambda step, steps, loss, rate: found.append(loss))
        return found

    alone = losses()
    # What the arguments say where there are two GPUs, and the model is not on the first.
    monkeypatch.setattr(TrainingArguments, "n_gpu", 2)
    monkeypatch.setattr(
        TrainingArguments, "device", property(lambda self: self._setup_devices and torch.device("meta"))
    )
    assert len(alone) == 4
    assert losses() == alone


def test_a_transform_is_given_the_tokens_before_each_answer_token():
    seen = []

    class Watching(bench.Transform):
        def batched(self, logits, positions):
            seen.extend(positions.tokens)
            return logits

    queries = tiny.queries(4)
    tuned(lambda victim: bench.Deployment(transform=Watching()), "full", queries=queries, num_train_epochs=1)
    assert sorted(seen) == sorted(query.ids[:end] for query in queries for end in range(query.answer, len(query)))
