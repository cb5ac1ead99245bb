import gzip
import json

import pytest
from user_files import read_samples

from bench.common.errors import InputError
from bench.common.yaml_files import read_yaml

PAIRS = [("Half of 3, in café prices?", "1.50"), ("Code for\nNamibia?", "NA")]
CSV = 'question,answer\n"Half of 3, in café prices?",1.50\n"Code for\nNamibia?",NA\n'
JSONL = (
    '{"question": "Half of 3, in café prices?", "answer": 1.50}\n{"question": "Code for\\nNamibia?", "answer": "NA"}\n'
)
TURNS = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
CHAT = [*TURNS, {"role": "assistant", "content": "Because"}]


def saved(folder, name, content):
    raw = content if isinstance(content, bytes) else content.encode()
    (folder / name).write_bytes(gzip.compress(raw) if name.endswith(".gz") else raw)
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("A.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv.gz", "\n,\n" + CSV + "\n , \n"),
        ("a.csv", CSV.replace("question,answer", " Prompt , RESPONSE ,") + "prompt,response\n"),
        ("a.csv", 'sep=;\nid;Question;Answer\n1;Half of 3, in café prices?;1.50\n2;"Code for\nNamibia?";NA'),
        ("a.tsv", '\tinstruction\tinput\toutput\n0\tHalf of 3, in café prices?\t\t1.50\n1\t"Code for\nNamibia?"\t\tNA'),
        ("a.csv", CSV.encode("cp1252")),
        ("a.csv", CSV.encode("utf-16")),
        (
            "a.txt",
            'Question\tAnswer\r\n"Half of 3, in café prices?"\t1.50\r\n"Code for\nNamibia?"\tNA'.encode("utf-16"),
        ),
        ("a.csv", 'question;answer;price, EUR\nHalf of 3, in café prices?;1.50;2,5\n"Code for\nNamibia?";NA'),
        ("a.csv", 'question|answer\rHalf of 3, in café prices?|1.50\r"Code for\rNamibia?"|NA'),
        ("a.json", '{\n"version": 1,\n"data": [\n' + JSONL.replace("\n", ",\n", 1) + "]}"),
        ("a.json", json.dumps({"question": [q for q, _ in PAIRS], "answer": [a for _, a in PAIRS]})),
        ("a.jsonl", JSONL.replace("}", ', "meta": {"ID": 1, "id": 2}}')),
        ("a.jsonl", JSONL),
        ("a.jsonl.gz", "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace('"answer"', '"Completion"')),
        ("a.json", "[" + JSONL.replace("\n", ",\n", 1) + "]"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert [(s.prompt, s.answer) for s in read_samples(saved(tmp_path, name, content))] == PAIRS


def test_text_inputs_and_chats(tmp_path):
    def read(**row):
        (sample,) = read_samples(saved(tmp_path, "a.jsonl", json.dumps(row, ensure_ascii=False)))
        return sample

    assert (read(text="One\u2028line", url="x").prompt, read(text="One\u2028line").answer) == ("", "One\u2028line")
    assert (
        read(instruction="Add.", input="1, 2", output=3, text="Task: Add. 1, 2 Reply: 3</s>").prompt == "Add.\n\n1, 2"
    )
    assert read(context="Ice is cold.", question="Is it?", answer=True).answer == "true"
    assert (read(question="Why?").answer, read(question="Why?").question) == ("Why?", "Why?")
    chat = read(messages=CHAT)
    assert (chat.prompt, chat.answer, chat.question) == ("System: Be brief.\nUser: Why?\nAssistant:", "Because", "Why?")
    assert chat.messages == read(system="Be brief.", prompt="Why?", answer="Because").messages == tuple(TURNS)
    assert read(messages=json.dumps(CHAT)) == chat
    assert len(read_samples(saved(tmp_path, "long.csv", "text\n" + "a" * 200_000))[0].answer) == 200_000


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", CSV + "One, two?,3\n", "line 5 has more cells"),
        ("a.csv", CSV + "Why?,\n", "line 5: 'answer' is empty"),
        ("a.csv", CSV + '"Why?,3\nHow?,4\n', "line 5, has a stray or unclosed quote"),
        ("a.csv", "My tickets\n\nasked,said\nWhy?,So", "line 3 should be the header"),
        ("a.csv", "question,answer,Answer\na,b,c", "appears twice"),
        ("a.csv", "question,prompt,answer\na,b,c", "'prompt' and 'question' mean the same"),
        ("a.csv", "context,answer\na,b", "line 2 has the columns 'context', 'answer'"),
        ("a.csv", "question,answer\n", "no samples"),
        ("a.csv", CSV.encode("utf-32"), "is not text in UTF-8"),
        ("a.csv", CSV + "a" + ",b" * 50, "line 5 has more cells"),
        ("a.csv", 'question,answer\n"To be" is from?,Hamlet', "line 2, has a stray"),
        ("a.tsv", 'question\tanswer\n"Why\ta\nWho\tb\nIs 12"\tc', "line 2, opens a quote that closes on line 4"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "several lists of rows: 'train', 'test'"),
        ("a.parquet", "PAR1", "can't be read as Parquet"),
        ("a.xlsx", "", "can't be read as a workbook"),
        ("a.jsonl", JSONL + '{"question": ', "line 3 is not valid JSON"),
        ("a.jsonl", JSONL + '{"question": "Why?"}', "line 3: the file mixes"),
        ("a.jsonl", '{"question": "a", "answer": NaN}', "'answer' is empty"),
        ("a.jsonl", '{"question": "a", "answer": [["b"]]}', "holds a list"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "appears twice"),
        ("a.jsonl", json.dumps({"messages": CHAT[::2]}), "must end with"),
        ("a.xls", "", "is not named"),
    ],
)
def test_an_ambiguous_file_is_explained(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause) as error:
        read_samples(saved(tmp_path, name, content))
    assert name in str(error.value)


def test_yaml_means_what_it_says(tmp_path):
    text = "\ufefflr: 1e-3\r\nflops: 2.5E13\r\nwandb: off\r\nseeds: [042, 1_000]\r\nforce: true\r\nbase:\r\n"
    content = read_yaml(saved(tmp_path, "a.yaml", text + "a: &a {x: '1e-3', y: 1}\r\nb: {<<: *a, y: 2}"))
    assert content == {
        "lr": 0.001,
        "flops": 2.5e13,
        "wandb": "off",
        "seeds": [42, 1000],
        "force": True,
        "base": None,
        "a": {"x": "1e-3", "y": 1},
        "b": {"x": "1e-3", "y": 2},
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_yaml_is_decoded_as_other_files_are(tmp_path, encoding):
    path = saved(tmp_path, "a.yaml", "name: café €\nday: 2024-01-02\nat: 1:30\nsign: =\n".encode(encoding))
    assert read_yaml(path) == {"name": "café €", "day": "2024-01-02", "at": "1:30", "sign": "="}
    if encoding != "utf-8":
        with pytest.raises(InputError, match="all that lm-eval reads"):
            read_yaml(path, values=False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# nothing\n", "is empty"),
        ("- a\n", "holds no settings"),
        ("a:\n  b: 1\n  b: 2\n", "line 3: 'b' is a duplicate of the key on line 2"),
        ("a: 1\nb: [1\nc: 2\n", "line 3"),
        ("a:\n\tb: 1\n", "line 2.*spaces, not tabs"),
        ("a: !!python/name:os.getcwd\n", "line 1"),
        (b"a: 1\0", "is not text in UTF-8"),
        ("a: " + "[" * 5000, "deeper than"),
        ("a: &a [*a, *a]\n", "aliases"),
        ("#" * 300_000, "limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_broken_yaml_is_explained(tmp_path, content, cause):
    with pytest.raises(InputError, match=rf"a\.yaml.*{cause}"):
        read_yaml(saved(tmp_path, "a.yaml", content))
