"""A file that is past a stated limit is refused before it is held in memory."""

import gzip
import json
import time
import tracemalloc
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bench.common.errors import InputError
from bench.data import limits
from bench.data.folder import DataFolder
from bench.data.queries import open_queries
from bench.data.user_files.reading import read_user_file

MEGABYTE = 1_000_000


def refuses_in_little_memory(read, cause):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            read()
        return tracemalloc.get_traced_memory()[1] < 30 * MEGABYTE
    finally:
        tracemalloc.stop()


def nested(depth):
    return '{"question": "Q", "answer": "A", "context": ' + "[" * depth + '"C"' + "]" * depth + "}"


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt", "a.xlsx", "a.parquet"])
def test_a_small_gzip_that_unpacks_to_far_more(tmp_path, name):
    path = tmp_path / f"{name}.gz"
    path.write_bytes(gzip.compress(b"a" * MEGABYTE) * 200)
    assert refuses_in_little_memory(lambda: read_user_file(path), "200 times its size|characters a row")


def test_a_dataset_in_the_data_folder_has_limits_too(tmp_path):
    path = tmp_path / "train/own/train.jsonl.gz"
    path.parent.mkdir(parents=True)
    path.write_bytes(gzip.compress(b'{"text": "a"}\n' * 100_000) * 40)
    assert refuses_in_little_memory(lambda: DataFolder(tmp_path).rows("train/own", "train"), "200 times its size")
    for depth in (60, 100_000):
        path.write_bytes(gzip.compress(nested(depth).encode()))
        with pytest.raises(InputError, match="line 1 is nested deeper"):
            DataFolder(tmp_path).rows("train/own", "train")


def test_a_huge_file_is_refused_before_it_is_hashed(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(100 * limits.MAX_BYTES)
    for read in (lambda path: open_queries(str(path), DataFolder()), read_user_file):
        assert refuses_in_little_memory(lambda read=read: read(tmp_path / "a.csv"), "limit of 1 GB")


def test_a_workbook_that_unpacks_to_too_much(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b" " * 20 * MEGABYTE)
    with pytest.raises(InputError, match="200 times its size"):
        read_user_file(tmp_path / "a.xlsx")


@pytest.mark.parametrize("in_a_list", [False, True])
def test_a_parquet_file_that_repeats_one_long_text(tmp_path, in_a_list):
    texts = pa.DictionaryArray.from_arrays([0] * 2000, ["a" * MEGABYTE])
    column = pa.ListArray.from_arrays([0, 2000], texts) if in_a_list else texts
    pq.write_table(pa.table({"text": column}), tmp_path / "a.parquet", store_schema=False)
    assert refuses_in_little_memory(lambda: read_user_file(tmp_path / "a.parquet"), "limit of 1 GB")


def test_a_parquet_file_of_too_many_rows(tmp_path):
    pq.write_table(pa.table({"text": pa.nulls(limits.MAX_ROWS + 1, pa.string())}), tmp_path / "a.parquet")
    assert refuses_in_little_memory(lambda: read_user_file(tmp_path / "a.parquet"), "2,000,000 rows")


def test_nesting_is_read_up_to_the_limit(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(nested(limits.MAX_DEPTH - 1))
    assert read_user_file(path).rows[0].sample.prompt == "C\n\nQ"
    for depth in (limits.MAX_DEPTH, 600, 100_000):
        path.write_text(nested(depth))
        with pytest.raises(InputError, match="nested deeper than the limit of 50 levels"):
            read_user_file(path)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.txt", "\n".join),
        ("a.csv", lambda texts: "\n".join(["text", *texts])),
        ("a.json", json.dumps),
        ("a.jsonl", lambda texts: "\n".join(json.dumps({"text": text}) for text in texts)),
    ],
)
def test_rows_are_read_up_to_the_limit_of_their_number_and_length(tmp_path, monkeypatch, name, write):
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 10)

    def read(texts):
        (tmp_path / name).write_text(write(texts))
        return read_user_file(tmp_path / name).rows

    assert len(read(["a" * 10] * 3)) == 3
    with pytest.raises(InputError, match="limit of 3 rows"):
        read(["a"] * 4)
    with pytest.raises(InputError, match="limit of 10 characters a row"):
        read(["a" * 11] * 2)


def test_a_text_that_all_rows_share_counts_for_each(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"system": "a" * MEGABYTE, "data": [{"question": "Q"}] * 1001}))
    with pytest.raises(InputError, match="limit of 1 GB"):
        read_user_file(tmp_path / "a.json")


def test_a_wide_header_over_short_rows(tmp_path):
    for width, rows, cause in ((2001, 1, "2,000 columns"), (2000, 10_001, "20,000,000 values")):
        (tmp_path / "a.csv").write_text(",".join(["text", *["x"] * (width - 1)]) + "\na" * rows)
        with pytest.raises(InputError, match=cause):
            read_user_file(tmp_path / "a.csv")


@pytest.mark.parametrize("cell", ["[" + "\\'" * 100_000 + "]", "[" + "1 " * MEGABYTE + "]"], ids=["quotes", "items"])
def test_a_long_cell_that_only_looks_like_a_list_stays_text(tmp_path, cell):
    (tmp_path / "a.csv").write_text(f"question,answers\nQ,{cell}")
    started = time.process_time()
    assert read_user_file(tmp_path / "a.csv").rows[0].answers == (cell,)
    assert time.process_time() - started < 3
