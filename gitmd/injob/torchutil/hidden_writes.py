"""Tells of writes that move no tensor's version, before they happen, and of memory for which it could not.

1. A write through `.data`, by an optimizer's step or by a replayed graph is announced.
2. After `start_for_checkpoints`, so is one by a process group, an extension's operator, a fused update, the program's
   own CUDA graph or a storage's method; and the taking of an address, which Triton and ctypes begin with.
3. A storage that has had a tensor with a version of its own is a suspect, until no such tensor is found.
4. Nothing tells of a write by another library or process that shares the memory, or by an extension that takes tensors
   straight from Python. `is_exported`, `is_shared` and `may_miss_any` tell where those are possible.

An address that is kept for later leaves no trace when it is used; `content_checks` looks for such writes. Storages are
known by their `key`.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import importlib.machinery
from collections.abc import Collection, Iterable
from typing import Any, ClassVar, Protocol

import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks as _step_hooks

from . import extensions, shared_storages
from .interception import Replacements, noting
from .process_state import MAIN
from .shared_storages import key as key
from .shared_storages import storage_of
from .weak_set import WeakSet

MAY_MISS_ANY = "reads tensors that an extension could change unnoticed before the backward pass"
MIN_BETWEEN_PRUNINGS = 16  # new storages
_STORAGE_WRITERS = "copy_", "fill_", "resize_", "__setitem__", "_byteswap", "_set_from_file"
_DATA, _Storage = torch._C.TensorBase.data, torch._C.StorageBase
_WEIGHTS = torch.Tensor, torch.nn.Parameter
_is_compiling = torch.compiler.is_dynamo_compiling


class Listener(Protocol):
    def before_write(self, storages: Collection[int] | None) -> None:
        """None stands for any storage. It may be called on any thread, and must not raise."""


class Follower(Protocol):
    def after_swap(self, tensor: Any) -> None:
        """The program has assigned to this tensor's `.data`."""


class ResizeListener(Protocol):
    def after_resize(self, tensor: Any) -> None:
        """The program has given this tensor `.data` of another shape."""


class Addresses:
    """Of the long-lived storages that checkpoints read."""

    watched: ClassVar[set[int]] = set()
    untaken: ClassVar[set[int]] = set()  # those whose address the program has not taken since
    taken = 0  # how often one has left that set
    have_been_written_to = False  # with no announcement


_listeners: WeakSet[Listener] = WeakSet()
followers: WeakSet[Follower] = WeakSet()
_resize_listeners: WeakSet[ResizeListener] = WeakSet()
_users: set[str] = set()
_for_exports, _for_resizes, _for_all, _for_checkpoints = (Replacements() for _ in range(4))
# Each key in these stands for a weak reference, which keeps it from being used again.
_aliased: set[int] = set()  # a tensor with a version of its own has been made over these
_exported: set[int] = set()
_pruned_at: dict[int, int] = {}  # for each of the two, the size at which those that are gone are next taken out


def watch_exports() -> None:
    """As early as can be, and for good: an export cannot be found afterwards."""
    if _for_exports:
        return
    interface = torch.Tensor.__cuda_array_interface__
    _for_exports.replace(
        torch.Tensor, "__cuda_array_interface__", interface.getter(noting(interface.fget, _note_export))
    )
    for owner, name in ((torch.Tensor, "__dlpack__"), (torch, "to_dlpack"), (torch.utils.dlpack, "to_dlpack")):
        _for_exports.function(owner, name, _note_export)
    for name in ("_share_cuda_", "__getitem__"):  # a slice is another storage over the same memory
        _for_exports.look_up(torch.UntypedStorage, name, _note_export)


def watch_resizes(listener: ResizeListener) -> None:
    """For good. Reading `.data` stays as fast as it was."""
    _resize_listeners.add(listener)
    if "data" not in vars(torch.Tensor):
        _for_resizes.replace(torch.Tensor, "data", _assignable_data)


def start(user: str) -> bool:
    """Returns whether writes are being noticed. They are not if the program has a `data` property of its own."""
    if not _users and vars(torch.Tensor).get("data", _assignable_data) is _assignable_data:
        find_older_aliases.cache_clear()
        _for_all.replace(torch.Tensor, "data", _data)
    _users.add(user)
    return vars(torch.Tensor).get("data") is _data


def start_for_checkpoints(user: str) -> bool:
    """As `start`, and also hears of the calls that would slow other programs down."""
    if not _for_checkpoints:
        watch_exports()
        _watch_calls()
    return start(user)


def stop(user: str) -> None:
    _users.discard(user)
    announce(None)
    if not _users:
        _for_all.undo()
        _for_checkpoints.undo()
        for listener in list(_resize_listeners):
            watch_resizes(listener)


def listen(listener: Listener) -> None:
    """Until it is gone, or is passed to `forget`."""
    _listeners.add(listener)
    _step_hooks[id(_listeners)] = _before_step  # a handle would move a counter that models read


def forget(listener: Listener) -> None:
    _listeners.discard(listener)


def after_backward() -> None:
    """Optimizers are hooked only while somebody listens."""
    if not _listeners:
        _step_hooks.pop(id(_listeners), None)


def announce(storages: Collection[int] | None) -> None:
    for listener in _listeners:
        listener.before_write(storages)


def may_miss_any() -> bool:
    """Whether any tensor at all could be written to with no announcement."""
    return Addresses.have_been_written_to or extensions.is_any_loaded()


def suspects(storages: frozenset[int]) -> set[int]:
    """Those of them that have ever had an alias."""
    find_older_aliases()
    return _aliased & storages


def is_exported(storages: frozenset[int]) -> bool:
    """Nothing tells when another library lets go of memory, or writes to it."""
    find_older_aliases()
    return not storages.isdisjoint(_exported)


def is_shared(tensor: Any) -> bool:
    """Whether its memory has come from another library or is NumPy's too, or it has no version to move."""
    return bool(tensor.is_inference() or not storage_of(tensor).resizable())


def may_miss(inputs: Collection[Any]) -> bool:
    """A write to one of these. Inputs are mostly new, so it does not pay to ask whether an alias still lives."""
    storages = frozenset(map(key, inputs))
    return bool(suspects(storages)) or is_exported(storages) or any(map(is_shared, inputs))


@functools.cache
def find_older_aliases() -> None:
    """Once after `start`. It takes some tenths of a second in a large program."""
    aliased, exported = shared_storages.find()
    for each in aliased.values():
        _note_alias(each)
    for each in exported:
        _note_export(each)
    extensions.is_any_loaded()


def _keys(values: Iterable[Any]) -> list[int]:
    """Of the tensors and storages among them, and in their lists."""
    found = []
    for value in values:
        if isinstance(value, (list, tuple)):
            found += _keys(value)
        elif isinstance(value, torch.Tensor):
            found += [key(value)] if torch._C._has_storage(value) else []
        elif isinstance(value, _Storage):
            found.append(value._cdata)
    return found


def announce_to(*args: Any, **kwargs: Any) -> None:
    """Announces a write to each tensor and storage among these, and in their lists."""
    if _listeners and (storages := _keys((*args, *kwargs.values()))):
        announce(storages)


def _note_any(*_: object) -> None:
    announce(None)


def _remember(known: set[int], value: Any) -> None:
    """Not by `StorageWeakRef`, whose lines would count as the program's in a call that is being followed."""
    if _is_compiling() or not (storages := _keys([value])):
        return
    if _listeners:
        announce(storages)
    if storages[0] not in known:
        if len(known) >= _pruned_at.get(id(known), 0) and _thread.get_ident() == MAIN:  # only one thread may free them
            for old in list(known):
                if old in known and _Storage._expired(old):
                    known.remove(old)
                    _Storage._free_weak_ref(old)
            _pruned_at[id(known)] = 2 * len(known) + MIN_BETWEEN_PRUNINGS
        with torch._C.DisableTorchFunction():
            known.add((value if isinstance(value, _Storage) else storage_of(value))._weak_ref())


def _note_alias(value: Any) -> None:
    _remember(_aliased, value)


def _note_export(value: Any = None, /, *_: object, **__: object) -> None:
    _remember(_exported, value)


def _note_set(tensor: Any, /, source: Any = None, *_: object, **__: object) -> None:
    """Of `Tensor.set_`."""
    source = source._untyped_storage if isinstance(source, torch.TypedStorage) else source
    is_used = isinstance(source, _Storage) and torch._C._storage_Use_Count(source._cdata) > 1
    if is_used or isinstance(source, torch.Tensor):
        _note_alias(source)


def _note_numpy(tensor: Any) -> None:
    """`is_shared` shows it for an input."""
    announce_to(tensor) if Addresses.watched.isdisjoint(_keys([tensor])) else _note_export(tensor)


def _note_address(value: Any) -> None:
    for storage in _keys([value]):
        if storage in Addresses.untaken:
            Addresses.untaken.discard(storage)
            Addresses.taken += 1
        if _listeners:
            announce((storage,))


def _note_operator(operator: Any, /, *args: Any, **kwargs: Any) -> None:
    """PyTorch's own operators move versions, except for the fused updates. Others need not."""
    if _listeners:
        name = getattr(operator, "_overloadpacket", operator)._qualified_op_name
        if not name.startswith(("aten::", "prim::", "prims::")) or _is_fused_update(name.partition("::")[2]):
            announce_to(args, *kwargs.values())


def _is_fused_update(name: str) -> bool:
    return name.startswith("_fused_") and name.endswith("_")


def _note_import(*_: object) -> None:
    extensions.is_any_loaded.cache_clear()


def _get_data(tensor: Any) -> Any:
    alias = _DATA.__get__(tensor)
    _note_alias(alias)
    return alias


def _assign_data(tensor: Any, value: Any) -> None:
    shape = tensor.shape if type(tensor) in _WEIGHTS and not (_is_compiling() or tensor.is_nested) else None
    _DATA.__set__(tensor, value)
    for listener in _resize_listeners if shape is not None and shape != tensor.shape else ():
        listener.after_resize(tensor)


def _set_data(tensor: Any, value: Any) -> None:
    if not _is_compiling():
        announce_to(tensor)
    _note_alias(value if isinstance(value, torch.Tensor) else None)
    _assign_data(tensor, value)
    for follower in () if _is_compiling() else followers:
        follower.after_swap(tensor)


_data = property(_get_data, _set_data, _DATA.__delete__, _DATA.__doc__)
_assignable_data = property(_DATA.__get__, _assign_data, _DATA.__delete__, _DATA.__doc__)


def _before_step(optimizer: Any, *_: object) -> None:
    if _listeners and not _is_compiling():
        storages = None
        with contextlib.suppress(RuntimeError, LookupError, TypeError):
            storages = {key(each) for group in optimizer.param_groups for each in group["params"]}
        announce(storages)


def _watch_calls() -> None:
    watch, tensors, storages = _for_checkpoints, torch.Tensor, torch.UntypedStorage
    for owner, name in ((tensors, "data_ptr"), (tensors, "untyped_storage"), (storages, "data_ptr")):
        watch.look_up(owner, name, _note_address, _note_any)
    watch.look_up(tensors, "numpy", _note_numpy, _note_any)
    watch.method(tensors, "set_", _note_set, _note_any, torch.is_tensor)
    for name in _STORAGE_WRITERS:
        watch.look_up(storages, name, announce_to, _note_any)
    for owner in (torch._ops.OpOverload, torch._ops.OpOverloadPacket):
        watch.function(owner, "__call__", _note_operator)
    for name in filter(_is_fused_update, list(vars(torch))):
        watch.function(torch, name, announce_to)
    watch.look_up(torch.cuda.CUDAGraph, "replay", _note_any, _note_any)
    watch.look_up(torch.autograd.grad_mode._unsafe_preserve_version_counter, "__enter__", _note_any)
    watch.look_up(importlib.machinery.ExtensionFileLoader, "create_module", _note_import)
    _note_import()
    # C++ would take a wrapper for a method of a subclass in Python, and the two would call each other without end.
    for group in (groups := _process_groups()):
        for name, method in list(vars(group).items()):
            if "Work" in str(getattr(method, "__doc__", "")).partition("->")[2].partition("\n")[0]:
                watch.method(group, name, announce_to, _note_any, lambda each: type(each) in groups)


def _process_groups() -> list[type]:
    """With the backends behind them."""
    classes = vars(getattr(torch._C, "_distributed_c10d", object))
    return [each for name, each in classes.items() if name == "Backend" or name.lstrip("_").startswith("ProcessGroup")]
