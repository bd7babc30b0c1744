"""Parquet: the schema, the metadata and the rows in order, but not row groups, encodings or compression."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gitmd.gate.outputs.parts import MAX_STREAMED_BYTES, Format, Part

ROWS = 4096  # read at a time


def _column(values: Any) -> Iterator[Part]:
    import pyarrow as pa

    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    if isinstance(values, pa.DictionaryArray):
        values = values.dictionary_decode()
    if isinstance(values, pa.MapArray):
        values = values.cast(pa.list_(pa.struct([values.type.key_field, values.type.item_field])))
    yield values.is_null().to_numpy(zero_copy_only=False)
    values, kind = values.drop_null(), values.type
    if pa.types.is_struct(kind):
        for field in values.flatten():
            yield from _column(field)
    elif pa.types.is_nested(kind):
        yield pa.compute.list_value_length(values).to_numpy()
        yield from _column(values.flatten())
    elif pa.types.is_time(kind):
        yield values.view(f"int{kind.bit_width}").to_numpy()
    elif pa.types.is_primitive(kind):
        yield values.to_numpy(zero_copy_only=False)
    else:  # strings, bytes and decimals
        yield [str(each) for each in values.to_pylist()]


def _tables(file: Any) -> Iterator[Any]:
    """ROWS rows each, wherever the row groups end."""
    import pyarrow as pa

    held = file.schema_arrow.empty_table()
    for batch in file.iter_batches(ROWS, use_threads=False):
        held = pa.concat_tables([held, pa.Table.from_batches([batch])])
        while held.num_rows >= ROWS:
            yield held.slice(0, ROWS)
            held = held.slice(ROWS)
    if held.num_rows:
        yield held


def _read(path: Path) -> Iterator[Part]:
    import pyarrow.compute
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        schema = file.schema_arrow
        yield [f"{field.name!r} {field.type} {field.nullable} {field.metadata}" for field in schema]
        metadata = {**(file.metadata.metadata or {}), **(schema.metadata or {})}
        metadata.pop(b"ARROW:schema", None)  # all the above again, encoded
        yield [each.decode("latin-1") for pair in sorted(metadata.items()) for each in pair]
        for table in _tables(file):
            for column in table.columns:
                yield from _column(column.combine_chunks())


FORMAT = Format("Parquet", lambda head: head.startswith(b"PAR1\x15"), _read, MAX_STREAMED_BYTES)
