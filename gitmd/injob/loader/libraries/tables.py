"""pandas, Arrow and Hugging Face's datasets. A table in memory is compared whole, and a mapped one by its file."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable
from typing import Any

from ...torchutil.memory_spans import span
from ..held_state import Held
from .library import Guard, Library, Replacement

_PLAIN_CELLS = {str, bytes, int, float, bool, type(None)}
_ARROW_CLASSES = "Array", "ChunkedArray", "Table", "RecordBatch", "Scalar", "DataType", "Schema", "Field"
_ARROW_FUNCTIONS = {"array", "chunked_array", "table", "record_batch", "scalar", "concat_arrays", "concat_tables"}


def watch_cells(array: Any, held: Held) -> None:
    held.value(lambda: (span(array), array.shape, array.strides, array.dtype))
    held.memory(span(array), array.copy("K") if array.dtype.hasobject else array)  # the copy keeps each cell alive
    held.objects(lambda: [array])
    if array.dtype.hasobject and not set(map(type, array.flat)) <= _PLAIN_CELLS:
        held.ordinary.extend(cell for cell in array.flat if type(cell) not in _PLAIN_CELLS)


class Pandas(Library):
    package = "pandas"
    trusted = ("pandas",)
    refused = frozenset(
        {
            # They read the clock for "now", or the caller's variables.
            *("pandas.core.tools.datetimes", "objects_to_datetime64", "date_range", "pandas.core.computation.eval"),
            # They reach files or servers from C, or change options.
            *(f"pandas.io.{name}" for name in ("parquet", "feather_format", "orc", "pytables", "sql", "spss", "xml")),
            *("pandas.io.parsers.arrow_parser_wrapper", "pandas.io.formats.format", "pandas.plotting._core"),
            *("set_option", "_set_option", "reset_option", "_reset_option"),
        }
    )
    own_calls = frozenset({"cpu_count", "sched_getaffinity", "getrefcount", "_getframe"})

    def is_harmless(self, thing: Any) -> bool:
        return str(getattr(thing, "__name__", "")) not in ("Timestamp", "Period", "now", "today", "utcnow")

    def settings(self) -> object:
        return repr(sys.modules["pandas._config.config"]._global_config)

    def watch(self, value: Any, held: Held) -> bool:
        pandas = sys.modules["pandas"]
        if type(value) in (pandas.DataFrame, pandas.Series):
            self._watch_frame(value, held)
        elif isinstance(value, pandas.Index):
            self._watch_index(value, held)
        elif isinstance(value, pandas.api.extensions.ExtensionArray):
            return self._watch_column(value, held)
        else:
            return value is pandas.NA or value is pandas.NaT or value is pandas.IndexSlice
        return True

    def _watch_frame(self, frame: Any, held: Held) -> None:
        def own() -> list[Any]:
            return [each for name, each in vars(frame).items() if name not in ("_item_cache", "_cacher", "_is_copy")]

        def parts() -> list[Any]:
            return [*frame._mgr.axes, *(block.values for block in frame._mgr.blocks)]

        held.objects(lambda: [type(frame), *own(), *parts()])
        held.value(lambda: [block.mgr_locs.as_array.tobytes() for block in frame._mgr.blocks])
        held.ordinary.extend(each for each in own() if each is not frame._mgr and each is not frame.flags)
        for each in parts():
            self._watch_part(each, held)

    def _watch_part(self, part: Any, held: Held) -> None:
        watch_cells(part, held) if isinstance(part, sys.modules["numpy"].ndarray) else held.part(part)

    def _watch_index(self, index: Any, held: Held) -> None:
        pandas = sys.modules["pandas"]
        held.objects(lambda: list(index.names))
        if isinstance(index, pandas.MultiIndex):
            for each in (*index.levels, *index.codes):
                self._watch_part(each, held)
        elif not isinstance(index, pandas.RangeIndex):
            self._watch_part(index._data, held)

    def _watch_column(self, column: Any, held: Held) -> bool:
        kinds = ("_pa_array",), ("_data", "_mask"), ("_ndarray",)
        if not (names := next((each for each in kinds if all(hasattr(column, name) for name in each)), None)):
            return False
        held.objects(lambda: [column.dtype, *(getattr(column, name) for name in names)])
        for name in (*names, *(["categories"] if hasattr(column, "categories") else ())):
            self._watch_part(getattr(column, name), held)
        return True


class Arrow(Library):
    """Its arrays never change, but the NumPy array or the file that one was made from may."""

    package = "pyarrow"
    trusted = ("pyarrow",)
    refused = frozenset(f"pyarrow.{name}" for name in ("parquet.core", "feather", "orc", "dataset", "fs", "ipc"))

    def is_harmless(self, thing: Any) -> bool:
        arrow = sys.modules["pyarrow"]
        if isinstance(thing, type):
            return issubclass(thing, tuple(getattr(arrow, name) for name in _ARROW_CLASSES))
        return thing.__name__ in _ARROW_FUNCTIONS

    def watch(self, value: Any, held: Held) -> bool:
        arrow = sys.modules["pyarrow"]
        parts: list[Any] = []
        if isinstance(value, (arrow.Table, arrow.RecordBatch)):
            parts = value.columns
        elif isinstance(value, arrow.ChunkedArray):
            parts = value.chunks
        elif isinstance(value, arrow.Array):
            for buffer in filter(None, value.buffers()):
                held.memory((buffer.address, buffer.size), buffer)
            parts = [value.dictionary] if isinstance(value, arrow.DictionaryArray) else []
        for each in parts:
            self.watch(each, held)
        return self.is_harmless(type(value))


class Datasets(Library):
    package = "datasets"
    trusted = ("datasets", "tqdm", "fsspec.core", "fsspec.utils")
    refused = frozenset(
        {
            "datasets.load",
            "datasets.arrow_writer",
            "datasets.fingerprint.Hasher",
            "_memory_mapped_record_batch_reader_from_file",
        }
    )
    own_calls = frozenset({"acquire", "release"})

    def watch(self, value: Any, held: Held) -> bool:
        """Its list of an Arrow table's batches is made once, and holds nothing more."""
        if not isinstance(value, sys.modules["datasets.table"].Table):
            return False
        held.objects(lambda: list(vars(value).values()))
        held.part(value.table)
        return True

    def settings(self) -> object:
        return {
            name: each for name, each in vars(sys.modules["datasets.config"]).items() if type(each) in (bool, int, str)
        }

    def guards(self, guard: Guard) -> Iterable[Replacement]:
        """Even a bar that is switched off takes a lock, which lies in shared memory, and starts a thread."""
        bars = sys.modules["datasets.utils.tqdm"].tqdm
        return [(bars, "_lock", threading.RLock()), (bars, "monitor_interval", 0)]
