"""Tells code and configuration, whose every byte a proof depends on, from data, which may change every week.

In doubt a small file is configuration: a miss is safer than a false match.
"""

import os
import re

from gitmd.shape.masking import CONFIG_SUFFIXES

SMALL_BYTES = 64 << 10
TINY_BYTES = 256
MAX_CONFIG_BYTES = 1 << 20

CODE = (
    *(".py", ".pyx", ".ipynb", ".sh", ".bash", ".r", ".jl", ".pl", ".pm", ".rb", ".lua", ".m", ".js", ".mjs", ".ts"),
    *(".tcl", ".awk", ".sql", ".smk", ".nf", ".wdl", ".jar", ".class", ".so", ".cu", ".cuh", ".cl", ".ptx", ".cubin"),
    *(".c", ".cc", ".cpp", ".h", ".hpp", ".f", ".f90", ".go", ".rs", ".java", ".j2", ".jinja"),
)
CONFIGURATION = (*CONFIG_SUFFIXES, ".env", ".properties", ".nml", ".prototxt", ".pbtxt", ".json5", ".in", ".inp")
_EITHER = (".json", ".xml", ".pkl", ".pickle")
_TEXT = (".txt", ".dat", ".list", ".lst", ".csv", ".tsv")
_DATA = re.compile(
    r"\.(?:np[yz]|h(?:df)?5|nc|zarr|parquet|arrow|feather|jsonl|pth?|ckpt|safetensors|onnx|gguf|bin|raw|mat|db|sqlite3?"
    r"|jpe?g|png|tiff?|bmp|gif|webp|exr|dcm|nii|wav|flac|mp[34]|ogg|avi|mkv|fa(?:st[aq])?|fq|[bs]am|vcf|pdb|cif|sdf|xyz"
    r"|ply|obj|la[sz]|gz|bz2|xz|zst|zip|tar|tfrecords?|log|out|ttf|lock)$"
)
_CONFIG_WORD = re.compile(r"conf|cfg|param|setting|hyp|option|opts|args|recipe|spec|threshold|rc$")
_DATA_WORD = re.compile(r"data|input|sample|record|corpus|result|\b(?:in|rows|train|test|val|valid)\b|20\d\d-?[01]\d")


def suffix(path: str) -> str:
    name = os.path.basename(path).lower()
    return name[name.rfind(".") :] if "." in name else ""


def is_surely_data(path: str) -> bool:
    return bool(_DATA.search(path.lower()))


def is_settings(path: str) -> bool:
    """By its name alone, as for a file that is not there."""
    ending, name = suffix(path), os.path.basename(path).lower()
    is_named_so = ending in ("", name, *_EITHER, *_TEXT) and bool(_CONFIG_WORD.search(name))
    return (ending in CONFIGURATION and ending not in CODE) or is_named_so


def is_content(path: str, size: int, head: bytes, role: str) -> bool:
    """`head` is the file's first bytes, and `role` that of the anchor by which it was reached."""
    ending = suffix(path)
    if ending in CODE or head.startswith((b"\x7fELF", b"#!")):
        return True
    if size > MAX_CONFIG_BYTES:
        return False
    if is_settings(path):
        return True
    if role in ("dated", "output") or _DATA_WORD.search(os.path.basename(path).lower().replace("_", " ")):
        return False
    if ending in _TEXT:
        return role == "place" and size <= TINY_BYTES
    return size <= SMALL_BYTES and (ending in _EITHER or b"\0" not in head)
