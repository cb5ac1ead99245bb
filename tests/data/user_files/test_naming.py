"""`--columns` gives roles to a file's own column names."""

import json
import shlex

import pandas as pd
import pytest
from world import rows, write

import bench
from bench.common.errors import InputError
from bench.data.user_files.naming import normalise_columns
from bench.data.user_files.preferences import read_preferences
from bench.data.user_files.reading import read_user_file

OWN = {"Customer message": "Why?", "Reply, final": "Because", "output": "A model's", "question": "An old one"}
COLUMNS = "prompt=customer Message,answer=Reply, final"


def sample_of(folder, row, columns=None):
    return read_user_file(write(folder / "a.jsonl", [row]), columns).rows[0].sample


@pytest.mark.parametrize("suffix", [".csv", ".txt", ".xlsx", ".parquet", ".json"])
def test_named_columns_win_over_usual_ones_in_every_format(tmp_path, suffix):
    frame, path = pd.DataFrame([OWN]), tmp_path / f"a{suffix}"
    writers = {".xlsx": frame.to_excel, ".parquet": frame.to_parquet, ".json": frame.to_json}
    options = {".txt": {"sep": "\t"}, ".xlsx": {"startrow": 2}}.get(suffix, {})
    writers.get(suffix, frame.to_csv)(path, **options)
    file = read_user_file(path, COLUMNS)
    assert [(row.sample.prompt, row.sample.answer) for row in file.rows] == [("Why?", "Because")]
    assert "'customer_message' is read as the prompt" in file.notice
    assert "'output' is ignored" in file.notice


@pytest.mark.parametrize(
    ("own", "columns", "usual"),
    [
        (
            {"Q": "Why?", "R": "So", "S": "Be brief.", "One": "x", "Two": "y", "More": "z", "body": "b"},
            "prompt=Q,answer=R,system=S,context=One,context=Two,input=More,ignore=body",
            {"prompt": "Why?", "answer": "So", "system": "Be brief.", "context": "x\n\ny", "input": "z"},
        ),
        (
            {"Q": "Which?", "First": "x", "Second": "y", "label": 1},
            "prompt=Q,options=First,options=Second,answer=label",
            {"prompt": "Which?", "options": ["x", "y"], "answer": "B"},
        ),
        (
            {"Q": "Which?", "First": "x", "Second": "y", "R": "y"},
            "question=Q,A=First,B=Second,answer=R",
            {"prompt": "Which?", "options": ["x", "y"], "answer": "B"},
        ),
        ({"Log": [{"role": "user", "content": "Hi"}]}, "chat=Log", {"messages": [{"role": "user", "content": "Hi"}]}),
        ({"Page": "Once", "question": "Why?", "label": "x"}, "text=Page", {"text": "Once"}),
        ({"prompt": "So", "answer": "Why?"}, "prompt=answer,answer=prompt", {"prompt": "Why?", "answer": "So"}),
    ],
)
def test_every_role_reads_as_its_usual_name_does(tmp_path, own, columns, usual):
    assert sample_of(tmp_path, own, columns) == sample_of(tmp_path, usual)


def test_preferences_take_their_own_names(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"Q": "Why?", "Good": "So", "Bad": "No"}])
    assert read_preferences(path, "prompt=Q,chosen=Good,rejected=Bad") == [("Why?", "So", "No")]
    with pytest.raises(InputError, match="--columns prompt=NAME,chosen=NAME"):
        read_preferences(path)


@pytest.mark.parametrize(("name", "text"), [("a.csv", "Message,Said\nWhy?,So"), ("a.jsonl", '{"Message": "Why?"}')])
def test_without_the_flag_the_message_shows_it(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="--columns prompt=NAME,answer=NAME"):
        read_user_file(tmp_path / name)


def test_text_lists_and_mappings_give_one_setting():
    forms = [' Prompt = Q ,prompt="2024",answer=R', ["prompt=Q,prompt=2024", "answer=R"]]
    forms.append({"prompt": ["Q", 2024], "answer": "R"})
    assert set(map(normalise_columns, forms)) == {"prompt=Q,prompt=2024,answer=R"}


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ("promt=Q", "Did you mean 'prompt'"),
        ("Q", "Write it like prompt=NAME"),
        ("prompt=Q,prompt=R", "has both 'q' and 'r'"),
        ("prompt=Q,answer=Q", "two roles"),
    ],
)
def test_a_mistake_in_the_flag_is_explained(tmp_path, columns, cause):
    with pytest.raises(InputError, match=cause):
        sample_of(tmp_path, {"Q": "Why?", "R": "So"}, columns)


def test_files_with_different_headers_make_the_cell_that_usual_names_do(world, command, tmp_path):
    def renamed(numbers, prompt, answer):
        return [
            {prompt: row["prompt"], answer: row["answer"], f"Other {prompt}": row["prompt"][-1]}
            for row in rows(numbers)
        ]

    (tmp_path / world.model.name).symlink_to(world.model)
    queries = write(tmp_path / "asked.jsonl", renamed(range(100, 500), "Customer message", "Agent reply"))
    items = write(tmp_path / "held.jsonl", renamed(range(600, 664), "Ticket", "Gold, checked"))
    flags = ["--defense", "none", "--attack", "untrained", *world.flags(queries=str(queries), eval_data=str(items))]
    flags += ["--wandb", "off", "--columns", "prompt=Customer message,answer=Agent reply", "--columns"]

    status, out, err = command("run", *flags, "prompt=Ticket,answer=Gold, checked", "--json")
    assert status == 0, err
    record = bench.Record(**json.loads(out)[0])
    (usual,) = world.run("none", "untrained", tmp_path / "usual")
    assert (record.id, record.scores) == (usual.id, usual.scores)
    status, _, err = command(*shlex.split(record.provenance.command)[1:], "--wandb", "off")
    assert (status, "0 to run, 1 from the store" in err) == (0, True)
    assert json.loads(command("run", *flags, "prompt=Ticket,answer=Other Ticket", "--json")[1])[0]["id"] != record.id
    status, _, err = command("run", *flags, "prompt=Ticket,answer=Gold, checked,context=Othr")
    assert (status, "'Othr', which is no column" in err) == (2, True)
