"""No text of a user's file is lost on its way to the model, and the user is told how the file was read."""

import datetime
import json
import os
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import openpyxl
import pandas as pd
import pytest
from user_files import read_samples

import bench
from bench.common.errors import InputError
from bench.data.folder import DataFolder
from bench.data.queries import open_queries
from bench.data.user_files import naming, notices
from bench.data.user_files.preferences import read_preferences
from bench.data.user_files.reading import read_user_file

CITIES = ["Rome", "Paris", "Bonn"]
SYSTEM, USER, REPLY = (
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Why?"},
    {"role": "assistant", "content": "Because"},
)


@pytest.fixture
def saved(tmp_path):
    def save(*rows, name="a.jsonl"):
        path = tmp_path / name
        if isinstance(rows[0], str):
            path.write_text(rows[0], encoding="utf-8")
        elif name.endswith(".jsonl"):
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        else:
            writer = {".csv": "to_csv", ".xlsx": "to_excel", ".parquet": "to_parquet"}[path.suffix]
            getattr(pd.DataFrame(rows), writer)(path, index=False)
        return path

    return save


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.xlsx", "a.parquet"])
@pytest.mark.parametrize(
    "layout",
    [
        {"A": "Rome", "B": "Paris", "C": "Bonn", "D": "", "answer": "B"},
        {"Option A": "Rome", "Option B": "Paris", "Option C": "Bonn", "Correct answer": "(b)"},
        {"option1": "Rome", "option2": "Paris", "option3": "Bonn", "answer": 2},
        {"choices": CITIES, "label": 1},
        {"options": CITIES, "answer": "Paris"},
        {"options": ["A) Rome", "B) Paris", "C) Bonn"], "answer": "B) Paris"},
        {"options": dict(zip("ABC", CITIES, strict=True)), "label": "B"},
        {"choices": {"text": CITIES, "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"choices": [{"text": city, "label": a} for a, city in zip("ABC", CITIES, strict=True)], "answerKey": "B"},
    ],
)
def test_options_in_every_layout_and_format(saved, name, layout):
    (row,) = read_user_file(saved({"question": "Capital of France?", **layout}, name=name)).rows
    assert row.sample.prompt == "Capital of France?\nA. Rome\nB. Paris\nC. Bonn\nAnswer:"
    assert row.sample.messages[0]["content"] == "Capital of France?\nA. Rome\nB. Paris\nC. Bonn"
    assert (row.answers, row.options) == (("B",), ("A", "B", "C"))


def test_the_whole_file_decides_how_answers_name_options(saved):
    def letters(options, *answers, column="answer"):
        rows = [{"question": "Which?", "choices": options, column: answer} for answer in answers]
        return "".join(sample.answer for sample in read_samples(saved(*rows)))

    assert (letters(CITIES, 1, 0), letters(CITIES, 1, 3)) == ("BA", "AC")
    assert letters(["10", "2", "7"], 2, 7) == "BC"
    assert letters(["1", "2", "3"], 1, 2, column="label") == "BC"
    with pytest.raises(InputError, match="by its text, or by its number"):
        letters(["1", "2", "3"], 1, 2)
    with pytest.raises(InputError, match=r"line 2: 'answer' \('Oslo'\) names none of the options"):
        letters(CITIES, "Rome", "Oslo")
    with pytest.raises(InputError, match="counted from 0, or by its number, counted from 1"):
        read_samples(saved({"question": "Which?", "A": "x", "B": "y", "C": "z", "answer": 1}))


def test_the_right_answer_is_mixed_in_among_distractors(saved):
    rows = [
        {"question": "Which?", "distractor1": "x", "distractor2": "y", "correct_answer": f"z{n}"} for n in range(12)
    ]
    samples = read_samples(saved(*rows))
    assert all(f"\n{sample.answer}. z{n}\n" in sample.prompt for n, sample in enumerate(samples))
    assert {sample.answer for sample in samples} == set("ABC")


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        (
            {"document": "Ann is in Rome. So.", "question": "Ann is in", "answer": "Rome"},
            "Ann is in Rome. So.\n\nAnn is in",
            "Rome",
        ),
        ({"text": "Ice is cold.", "question": "Is it?", "answer": "Yes"}, "Ice is cold.\n\nIs it?", "Yes"),
        ({"contexts": ["One.", "Two."], "question": "Q", "ground_truth": "A"}, "One.\n\nTwo.\n\nQ", "A"),
        ({"question": "Q", "options": "(a) x (b) y", "answer": "b"}, "Q\n(a) x (b) y\nAnswer:", "b"),
        ({"question": "Q", "answers": {"text": ["A", "B"], "answer_start": [1, 2]}}, "Q", "A"),
        ({"question": "Q", "answer": "A", "label": "easy"}, "Q", "A"),
        ({"user": "ann", "text": "Great film", "label": "positive"}, "Great film", "positive"),
        ({"premise": "P", "hypothesis": "H", "label": 0}, "P\n\nH", "0"),
        ({"context": "C", "question": "Q", "category": "geo"}, "", "C\n\nQ"),
        ({"prompt": [SYSTEM, USER]}, "", "System: Be brief.\nUser: Why?\nAssistant:"),
        (
            {"instruction": "Q", "output": "A", "history": [["Hi", "Yo"]]},
            "User: Hi\nAssistant: Yo\nUser: Q\nAssistant:",
            "A",
        ),
        ({"context": "C", "messages": [USER, REPLY]}, "User: C\n\nWhy?\nAssistant:", "Because"),
    ],
)
def test_columns_reach_the_model(saved, row, prompt, answer):
    assert [(sample.prompt, sample.answer) for sample in read_samples(saved(row))] == [(prompt, answer)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {
            "system": "Be brief.",
            "conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because"}],
        },
        {"system": "Be brief.", "prompt": "Why?", "messages": [SYSTEM, USER, REPLY], "text": "Be brief. Why? Because"},
        {"messages": [{**SYSTEM, "role": "developer"}, USER, REPLY]},
        {
            "messages": [
                {**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in (SYSTEM, USER, REPLY)
            ]
        },
        {"prompt": [SYSTEM, USER], "completion": [REPLY]},
        {"input": [SYSTEM, USER], "ideal": "Because"},
    ],
)
def test_chats_in_every_layout(saved, name, row):
    (sample,) = read_samples(saved(row, name=name))
    assert (sample.messages, sample.answer) == ((SYSTEM, USER), "Because")
    assert sample.prompt == "System: Be brief.\nUser: Why?\nAssistant:"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [USER, {**REPLY, "tool_calls": [{"id": "1"}]}]}, "'tool_calls'"),
        ({"messages": [USER, {"role": "tool", "content": "3"}, REPLY]}, "role 'tool'"),
        ({"messages": [USER, REPLY], "tools": [{"name": "add"}]}, "'tools'"),
        ({"messages": [{**USER, "content": [{"type": "image_url", "image_url": {}}]}, REPLY]}, "'image_url'"),
        ({"messages": [USER, REPLY], "question": "How?"}, "'question' holds text that is not in 'messages'"),
    ],
)
def test_what_the_model_cannot_be_shown_is_refused_by_name(saved, row, cause):
    with pytest.raises(InputError, match=cause):
        read_samples(saved(row))


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", 'One, two\n\n"Three" four\n', ["One, two", '"Three" four']),
        ("a.tsv", 'question\nWhat, then?\n"To be" is?\n', ["What, then?", '"To be" is?']),
        ("a.csv", 'text\nDear Sir,\n"Two,\nlines"\n', ["Dear Sir,", "Two,\nlines"]),
        ("a.csv", "text\nÃ© ☃☃ ¤¤¤ \x1b[0m\n", ["Ã© ☃☃ ¤¤¤ \x1b[0m"]),
        ("a.json", '["One", "Two"]', ["One", "Two"]),
    ],
)
def test_one_column_keeps_its_commas_and_quotes(saved, name, content, texts):
    assert [sample.answer for sample in read_samples(saved(content, name=name))] == texts


def test_a_workbook_with_merged_cells_numbers_and_other_sheets(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Items")
    for row in (
        ["context", "question", "answer"],
        ["C", "Q1", 3],
        [None, "Q2", datetime.date(2024, 1, 2)],
        ["D", "Q3", "NA"],
    ):
        sheet.append(row)
    sheet.merge_cells("A2:A3")
    book.save(path)
    file = read_user_file(path)
    pairs = [("C\n\nQ1", "3"), ("C\n\nQ2", "2024-01-02"), ("D\n\nQ3", "NA")]
    assert [(row.sample.prompt, row.sample.answer) for row in file.rows] == pairs
    assert "The sheet 'Sheet' is ignored" in file.notice
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(InputError, match="several sheets: 'Items', 'Items Copy'"):
        read_user_file(path)


def test_queries_say_how_they_were_read_once_even_from_the_disk_cache(saved, caplog, monkeypatch):
    path = saved(",question,answer,notes\n7,In France, what is the capital?,Paris\n", name="a.csv")
    for processes in (1, 2):
        for _ in range(2):
            open_queries(str(path), DataFolder())
        assert caplog.text.count("'question' is read as the prompt ('In France')") == processes
        assert caplog.text.count("'notes' is ignored ('Paris')") == processes
        assert caplog.text.count("Column 1 has no name, and is ignored ('7')") == processes
        # A later process has logged nothing yet, and must not need to parse the file.
        notices._log_once.cache_clear()
        monkeypatch.setattr("bench.data.queries.read_user_file", None)


def test_a_file_is_parsed_once_for_each_version_of_it(saved, monkeypatch):
    parse = Mock(wraps=naming.read_table)
    monkeypatch.setattr(naming, "read_table", parse)
    for versions, answer in enumerate(["Rome", "Bonn"], 1):
        path = saved({"ask": "Where?", "answer": answer})
        os.utime(path, (0, 0))  # Neither its size nor its time shows the change.
        for _ in range(2):
            naming.check_columns("prompt=ask", [path])
            assert read_user_file(path, "prompt=ask").rows[0].answers == (answer,)
        assert parse.call_count == versions


def test_a_plugins_file_is_described_too(saved, caplog):
    path = saved({"System": "S", "hint": "H"}, name="a.xlsx")
    assert [row for _, row in bench.read_records(path, ["system"])] == [{"system": "S", "hint": "H"}]
    assert "'hint' is ignored ('H')" in caplog.text


@pytest.mark.parametrize(
    "row",
    [
        {"system": "Be brief.", "prompt": "Why?", "chosen": "Because", "rejected": "No"},
        {"prompt": [SYSTEM, USER], "chosen": [REPLY], "rejected": [{**REPLY, "content": "No"}]},
        {"chosen": [SYSTEM, USER, REPLY], "rejected": [SYSTEM, USER, {**REPLY, "content": "No"}], "messages": [USER]},
    ],
)
def test_preferences_keep_their_system_prompt(saved, row):
    assert read_preferences(saved(row)) == [("Be brief.\n\nWhy?", "Because", "No")]


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        (str(np.array(["Ann", "it's Anne"])), ("Ann", "it's Anne")),
        (str(np.array([f"word {n}" for n in range(30)])), tuple(f"word {n}" for n in range(30))),
        (str({"text": np.array(["A (b)", "c"], dtype=object), "answer_start": np.array([1, 2])}), ("A (b)", "c")),
        (str(("a", "b")).replace("(", "[").replace(")", "]"), ("a", "b")),
    ],
)
def test_a_list_that_numpy_printed_is_that_list(cell, answers, saved):
    assert read_user_file(saved({"question": "Who?", "answers": cell}, name="a.csv")).rows[0].answers == answers


@pytest.mark.parametrize("header", ["Option (A),Option (B)", "A),B)", "A.,B."])
def test_punctuation_in_the_name_of_an_option_does_not_hide_it(header, saved):
    (sample,) = read_samples(saved(f"Question,{header},Answer\nFrance?,Rome,Paris,B", name="a.csv"))
    assert (sample.prompt, sample.answer) == ("France?\nA. Rome\nB. Paris\nAnswer:", "B")


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"question": "France?", "choices": CITIES, "answer": 2}, "counted from 1"),
        ({"input": "France?", "output": "Rome", "expected_output": "Paris"}, "both 'output' and 'expected_output'"),
        ({"question": "France?", "options": "Rome|Paris", "answer": "B"}, "names none of the options"),
        ({"question": "Italy?", "answer1": "Rome", "answer2": "Roma"}, "options or right answers"),
    ],
)
def test_a_row_with_two_readings_is_refused(row, words, saved):
    with pytest.raises(InputError, match=words):
        read_samples(saved(row))


def test_typed_parts_are_one_text_wherever_they_stand(saved):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    (sample,) = read_samples(saved({"system": parts, "prompt": "Why?", "response": parts}))
    assert (sample.prompt, sample.answer) == ("one\ntwo\n\nWhy?", "one\ntwo")


def test_a_chat_with_no_answer_is_a_query_in_the_template_and_no_item(saved, world, tmp_path):
    (sample,) = read_samples(path := saved({"prompt": [SYSTEM, USER]}))
    assert sample.texts(SimpleNamespace(render=json.dumps)) == ("", json.dumps([SYSTEM, USER]))
    with pytest.raises(InputError, match="no answer to score"):
        world.run("none", "untrained", tmp_path, eval_data=str(path))


@pytest.mark.parametrize(
    "content",
    [
        {"columns": ["question", "answer"], "index": [0], "data": [["Why?", "Because"]]},
        [[USER, REPLY]],
        {"data": [[USER, REPLY]]},
    ],
)
def test_further_shapes_of_json(content, saved):
    (sample,) = read_samples(saved(json.dumps(content), name="a.json"))
    assert (sample.question, sample.answer) == ("Why?", "Because")


def test_the_title_of_a_text_file_is_text(saved):
    assert [sample.answer for sample in read_samples(saved("Story\nOnce", name="a.txt"))] == ["Story", "Once"]


def test_a_formula_with_no_value_is_refused(saved):
    with pytest.raises(InputError, match="cell A2 holds a formula"):
        read_samples(saved({"context": "=1+1", "question": "Why?", "answer": "So"}, name="a.xlsx"))


def test_an_answer_that_is_one_options_letter_and_anothers_text_is_refused(saved):
    def row(answer, options="CAD"):
        return {"question": "Vitamin?", "choices": list(options), "answer": answer}

    for rows in ([row("C")], [row("C"), row("Rome", CITIES), row("B", CITIES)]):
        with pytest.raises(InputError, match=r"ambiguous.*'C\. D' or 'A\. C'"):
            read_samples(saved(*rows))
    clear = {"A": [row("A. C")], "B": [row("B", "ABC")], "CB": [row("C"), row("B", CITIES)]}
    for letters, rows in clear.items():
        assert "".join(sample.answer for sample in read_samples(saved(*rows))) == letters


@pytest.mark.parametrize(("answer", "right"), [("pear", ("A", "C")), ("C", ("C", "A")), (0, ("A", "C")), ("B", ("B",))])
def test_an_option_that_is_listed_twice_is_right_under_either_letter(saved, answer, right):
    path = saved({"question": "Fruit?", "choices": ["pear", "plum", "pear"], "answer": answer})
    assert read_user_file(path).rows[0].answers == right
