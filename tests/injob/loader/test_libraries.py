"""The loader lever on datasets that use other libraries."""

import re

import pytest
import torch

from tests.injob.loading import check_served, compare
from tests.injob.runtime import DEVICES, on_the_cpu
from tests.support import ROOT


@on_the_cpu
def test_json_pickles_arrays_and_opencv(user, spool, ordered):
    compare(user, spool, ordered("use.loader"), "loader_libraries.py", "cpu")
    stands_back = {
        "opencv_by_a_bound_name": "calls imread",
        "stat_by_a_bound_name": "calls posix.stat",
        "memory_map_written_just_after_a_worker_fetched": "changes state",
        "decoder_warns": "prints from a library",
        "pickle_calls_a_function": "unpickles a getpid",
        "unpickled_class_changes": "unpickles a Sample",
        "json_hook_prints": "print",
        "thread_local_set_later": "thread-local",
    }
    check_served(user, stands_back, 6)


@on_the_cpu
def test_tables_and_the_line_that_a_verdict_names(user, spool, ordered):
    pytest.importorskip("datasets")
    compare(user, spool, ordered("use.loader"), "loader_tables.py", "cpu")
    stands_back = {
        "pandas_tells_the_time": "to_datetime",
        "pandas_lends_its_memory": "changes state",
        "arrow_opens_a_file": "OSFile",
        "sparse_rows_in_shared_memory": "in shared memory",
    }
    served = check_served(user, stands_back, 6)
    lines = (ROOT / "tests/programs/loader_tables.py").read_text().splitlines()
    for name, text in {
        "pandas_marks_its_rows": "table.iloc[n, 1] = max(",
        "pandas_tells_the_time": 'pd.to_datetime("now")',
        "arrow_opens_a_file": 'pa.OSFile("bytes").read()',
        "pandas_rows": "row = self.table.iloc[n]",
    }.items():
        assert text in lines[int(re.search(r"\(at loader_tables.py:(\d+)\)$", served[name][1])[1]) - 1]


@on_the_cpu
def test_hdf5_sounds_texts_and_graphs(user, spool, ordered):
    if not hasattr(torch.jit, "script"):
        pytest.skip("torch-geometric cannot be imported beside this PyTorch")
    pytest.importorskip("torch_geometric")
    compare(user, spool, ordered("use.loader"), "loader_formats.py", "cpu")
    stands_back = {
        "hdf5_open_for_writing": "open for writing",
        "hdf5_opened_for_writing_each_time": "open for writing",
        "hdf5_external_link": "another file",
        "hdf5_virtual": "another file",
        "sound_written": "writes to a file",
    }
    check_served(user, stands_back, 6)


@pytest.mark.parametrize("device", DEVICES)
def test_image_files_through_torchvision(user, spool, ordered, device):
    compare(user, spool, ordered("use.loader"), "loader_images.py", device)
    check_served(user, {}, 30)  # of 80
