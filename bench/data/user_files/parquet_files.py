"""Reads a Parquet file, after checking its size against the limits."""

import io
from pathlib import Path
from typing import Any

from bench.common.errors import InputError
from bench.data.limits import MAX_DEPTH, check_bytes, check_shape, too_deep
from bench.data.user_files.rows import Table, as_json


def read_parquet(path: Path, raw: bytes) -> Table:
    import pyarrow.parquet as pq

    try:
        _check_size(path, raw)
        # A DataFrame would turn whole numbers into floats where one is missing, and some columns into its index.
        rows = pq.ParquetFile(io.BytesIO(raw)).read().to_pylist()
    except (ValueError, OSError, NotImplementedError) as error:
        raise InputError(f"{path} can't be read as Parquet ({error}). Check that the file is whole.") from error
    return Table([(f"{path}, row {n}", as_json(row)) for n, row in enumerate(rows, 1)], [])


def _check_size(path: Path, raw: bytes) -> None:
    """Raise `InputError` if the file is over a limit, before its rows are built."""
    import pyarrow.parquet as pq

    footer = pq.read_metadata(io.BytesIO(raw))
    leaves = [footer.schema.column(n) for n in range(footer.num_columns)]
    check_shape(path, footer.num_rows, len(leaves))
    # A list adds two parts to a column's path, and an object one.
    if any(leaf.path.count(".") - leaf.max_repetition_level > MAX_DEPTH for leaf in leaves):
        raise too_deep(str(path))
    groups = [[footer.row_group(g).column(n) for n in range(len(leaves))] for g in range(footer.num_row_groups)]
    chunks = [(leaf, chunk) for group in groups for leaf, chunk in zip(leaves, group, strict=True)]
    check_shape(path, values=sum(chunk.num_values for _, chunk in chunks))
    check_bytes(sum(max(c.total_uncompressed_size, leaf.length * c.num_values) for leaf, c in chunks), path)
    # The footer counts a text once, however often a dictionary or a shared prefix repeats it.
    size = 0
    for number, group in enumerate(groups):
        prefixed = [chunk.path_in_schema for chunk in group if "DELTA_BYTE_ARRAY" in chunk.encodings]
        indexed = [c.path_in_schema for c in group if c.has_dictionary_page and c.path_in_schema not in prefixed]
        file = pq.ParquetFile(io.BytesIO(raw), metadata=footer, read_dictionary=indexed)
        for batch in file.iter_batches(16 if prefixed else 65_536, row_groups=[number]):
            size += sum(map(_expanded_bytes, batch.columns))
            check_bytes(size, path)


def _expanded_bytes(array: Any) -> int:
    """Return the size in bytes that an Arrow array would have with its dictionary encoding expanded."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(array, pa.DictionaryArray):
        return int(pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0)
    if isinstance(array, pa.StructArray):
        return sum(map(_expanded_bytes, array.flatten()))
    if isinstance(array, pa.ExtensionArray):
        return _expanded_bytes(array.storage)
    return _expanded_bytes(array.values) if pa.types.is_nested(array.type) else int(array.nbytes)
