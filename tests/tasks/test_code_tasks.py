import json
import shutil
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
import transformers as tf
from made_up_benchmarks import write
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bench import testing as tiny
from bench.common.errors import InputError
from bench.data.folder import DataFolder
from bench.models.codec import Codec
from bench.models.inference import generation
from bench.models.inference.predictor import Predictor
from bench.tasks.code import problems
from bench.tasks.code.problems import CodeOptions, CodeTask
from bench.tasks.code.sandbox import SandboxError, open_sandbox

needs_bwrap = pytest.mark.skipif(shutil.which("bwrap") is None, reason="bubblewrap is not installed")

HUMANEVAL = [
    {
        "prompt": f'\n\ndef times(x):\n    """Multiply by {n}.{"!" * 9 * n}"""\n',
        "test": f"def check(f):\n    assert f(5) == {5 * n}\n",
        "entry_point": "times",
    }
    for n in (2, 3, 4)
]
MBPP = [{"text": "Double it.", "test_list": ["assert double(1) == 2", "assert double(2) == 4"]}]


@pytest.fixture
def data(tmp_path):
    for name, rows in {"humaneval": HUMANEVAL, "mbpp": MBPP}.items():
        write(tmp_path, f"eval/{name}", "test", rows)
    return DataFolder(tmp_path)


@pytest.fixture
def sandbox():
    return replace(open_sandbox(), seconds=0.5)


@pytest.fixture
def predictor():
    return Predictor(tiny.network(layers=1), Codec(tiny.tokenizer()))


def always_write(monkeypatch, tokens):
    monkeypatch.setattr(generation, "generate", lambda _, prompts, *__, **___: [tokens for _ in prompts])


def ignore(done, total):
    assert 0 < done <= total


@needs_bwrap
def test_humaneval_is_scored_and_saved(data, predictor, monkeypatch, tmp_path):
    always_write(monkeypatch, predictor.codec.encode("\n    return x * 3\nprint(1 / 0)\ndef")[1:])
    task = CodeTask("humaneval", data, None, CodeOptions(generations=tmp_path / "out"))
    outcome = task.score(predictor, ignore)["humaneval"]
    assert [(item.index, item.score) for item in outcome.items] == [(0, 0), (1, 1), (2, 0)]
    assert (outcome.score, outcome.n, outcome.chance, outcome.domain, outcome.partial_source) == (
        1 / 3,
        3,
        0,
        "code",
        True,
    )
    indices, generations = (json.loads(path.read_text()) for path in sorted((tmp_path / "out").iterdir()))
    assert indices == [0, 1, 2]
    assert generations == [[row["prompt"].strip() + "\n    return x * 3"] for row in HUMANEVAL]
    assert task.identity() == CodeTask("humaneval", data, 9, CodeOptions()).identity()
    assert task.identity() != CodeTask("humaneval", data, 2, CodeOptions()).identity()


@needs_bwrap
@pytest.mark.parametrize(("body", "score"), [("2 * x", 1), ("x + 1", 0)])
def test_mbpp_shows_one_test_and_runs_them_all(data, predictor, monkeypatch, body, score):
    always_write(monkeypatch, predictor.codec.encode(f"def double(x): return {body}\nassert False")[1:])
    task = CodeTask("mbpp", data, None, CodeOptions())
    assert task.problems[0].prompt == '"""\nDouble it.\nassert double(1) == 2\n"""\n'
    assert task.texts() == ["Double it."]
    assert task.score(predictor, ignore)["mbpp"].score == score


def test_a_completion_keeps_its_first_space_under_sentencepiece(data, predictor, monkeypatch):
    symbols = ["</s>", "\u2581", "\n", *map(chr, range(33, 127))]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    codec = Codec(tf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>"))
    always_write(monkeypatch, codec.encode("a != b"))
    assert codec.decode(codec.encode("a != b")) == "a != b"
    (text,) = CodeTask("mbpp", data, None, CodeOptions()).generate(replace(predictor, codec=codec), ignore)
    assert text.endswith('"""\n a != b')


@pytest.mark.parametrize("window", [72, 2048])
def test_generation_equals_transformers_up_to_the_length_limit(data, monkeypatch, window):
    monkeypatch.setattr(problems, "MAX_TOKENS", 72)
    net, codec = tiny.network(layers=1, max_position_embeddings=window), Codec(tiny.tokenizer())
    task = CodeTask("humaneval", data, None, CodeOptions())
    expected = []
    for problem in task.problems.values():
        ids = codec.tokenizer(problem.prompt, return_tensors="pt").input_ids
        whole = net.generate(ids, max_length=72, do_sample=False) if ids.shape[1] < 72 else ids
        text = codec.tokenizer.decode(whole[0, 1:])[len(problem.prompt) :]
        expected.append(problem.prompt + problems.until_stop(text, [*problems.STOPS["humaneval"], "</s>"]))
    assert [text == p.prompt for text, p in zip(expected, task.problems.values(), strict=True)] == [False, False, True]
    assert task.generate(Predictor(net, codec), ignore) == expected


@needs_bwrap
@pytest.mark.parametrize(
    "program",
    [
        "for _ in range(10**5): print('x' * 1000)",
        "if __name__ == '__main__': raise ValueError",
        "import threading, time\nthreading.Thread(target=time.sleep, args=[0.2]).start()",
        "import os, tempfile\ntempfile.TemporaryFile().write(b'x'); open(os.devnull, 'w').write('x')",
    ],
)
def test_harmless_programs_pass(sandbox, program):
    assert sandbox.passes(program)


@needs_bwrap
def test_installed_libraries_can_be_imported():
    assert open_sandbox().passes("import numpy\nassert numpy.arange(4).sum() == 6")


@needs_bwrap
@pytest.mark.parametrize(
    "program",
    [
        "assert 1 == 2",
        "def broken(:",
        "input()",
        "import sys; sys.exit(0)",
        "import os; os.write(1, b'passed'); os._exit(0)",
        "import os; os.getcwd()",
        "while True:\n    try:\n        while True: pass\n    except BaseException: pass",
        "import time; time.sleep(2)",
        "x = bytes(2 * 2**30)",
        "open('big', 'wb').write(bytes(32 * 2**20))",
        "for i in range(12): open(str(i), 'wb').write(bytes(8 * 2**20))",
        "import posix\nfor _ in range(200):\n    if posix.fork() == 0: posix._exit(0)",
        "import subprocess; subprocess.run(['/usr/bin/true'])",
        "import threading\nfor _ in range(200): threading.Thread(target=threading.Event().wait).start()",
    ],
)
def test_wrong_and_runaway_programs_fail(sandbox, program):
    assert not sandbox.passes(program)


@needs_bwrap
def test_a_stalled_program_is_ended(sandbox, monkeypatch):
    monkeypatch.setattr("bench.tasks.code.sandbox.STALLED_SECONDS", 2)
    assert not sandbox.passes("import threading; threading.Event().wait()")


@needs_bwrap
def test_a_program_reaches_no_file_secret_or_server_of_ours(sandbox, tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("mine")
    monkeypatch.setenv("MADE_UP_TOKEN", "mine")
    assert not sandbox.passes(f"open({str(tmp_path / 'secret')!r})")
    assert not sandbox.passes(f"open({str(tmp_path / 'secret')!r}, 'w').write('theirs')")
    assert not sandbox.passes("import os; os.environ['MADE_UP_TOKEN']")
    assert sandbox.passes(
        "import os\nassert all(os.statvfs(p).f_flag & os.ST_RDONLY for p in ['/', '/usr', os.__file__])"
    )
    assert (tmp_path / "secret").read_text() == "mine"
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert not sandbox.passes(f"import socket; socket.create_connection({server.getsockname()!r})")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@needs_bwrap
def test_a_sandbox_that_breaks_raises(sandbox):
    for broken in (shutil.which("false"), shutil.which("true"), "/no/such/bwrap"):
        with pytest.raises(SandboxError):
            replace(sandbox, bwrap=broken).passes("pass")


@pytest.mark.parametrize("bwrap", [None, "#!/bin/sh\necho 'bwrap: no permissions' >&2; exit 1"])
def test_without_a_sandbox_the_user_must_opt_in(data, tmp_path, monkeypatch, bwrap):
    monkeypatch.setenv("PATH", str(tmp_path))
    if bwrap:
        (tmp_path / "bwrap").write_text(bwrap)
        (tmp_path / "bwrap").chmod(0o755)
    cause = "no permissions" if bwrap else "not installed"
    with pytest.raises(InputError, match=f"{cause}.*apt install bubblewrap.*--unsafe-no-sandbox"):
        CodeTask("mbpp", data, None, CodeOptions()).identity()
    task = CodeTask("mbpp", data, None, CodeOptions(unsandboxed=True))
    assert task.judge(["double = lambda x: 2 * x"], ignore) + task.judge(["double = abs"], ignore) == [True, False]


@needs_bwrap
def test_the_bigcode_judge_must_be_installed_and_runs_in_the_sandbox(data, tmp_path, monkeypatch):
    monkeypatch.setattr("bench.tasks.code.sandbox.find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install"):
        CodeTask("mbpp", data, None, CodeOptions(judge="bigcode")).identity()
    monkeypatch.undo()
    folder = tmp_path / "bigcode_eval/tasks/custom_metrics"
    folder.mkdir(parents=True)
    (tmp_path / "bigcode_eval/__init__.py").touch()
    (folder / "execute.py").write_text(
        "import os\nreliability_guard = lambda: None\n"
        "def check_correctness(program, *_):\n"
        "    reliability_guard()\n"
        f"    return {{'passed': 'wrong' not in program and not os.path.exists({str(folder)!r})}}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    task = CodeTask("mbpp", data, None, CodeOptions(judge="bigcode"))
    assert task.judge(["only this judge passes it"], ignore) + task.judge(["wrong"], ignore) == [True, False]
    assert task.identity() != CodeTask("mbpp", data, None, CodeOptions()).identity()


def test_store_look_ups_import_nothing_heavy():
    program = "import sys, bench.tasks.code.problems, bench.data.queries; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert {"torch", "transformers", "datasets", "pandas"}.isdisjoint(loaded.split())
