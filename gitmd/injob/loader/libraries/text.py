"""Fast tokenizers, and the Python that transformers puts around them."""

from __future__ import annotations

import ctypes
import os
import pickle
import sys
from collections.abc import Iterable
from typing import Any

from ...torchutil.process_state import Unfit
from ..held_state import Held
from .library import Guard, Library, Replacement

SAMPLED_TOKENS = 32
_READING = {"encode", "encode_batch", "encode_batch_fast", "decode", "decode_batch", "post_process", "token_to_id"}
_READING |= {"id_to_token", "get_vocab", "get_vocab_size", "get_added_tokens_decoder", "num_special_tokens_to_add"}
_SETTING = {"enable_padding", "enable_truncation", "no_padding", "no_truncation"}  # which the state shows


def _model_state(tokenizer: Any) -> object:
    """Writing out a vocabulary takes 30 ms. Another model has another address, and training one changes its tokens."""
    model, size = tokenizer.model, tokenizer.get_vocab_size(False)
    address = ctypes.string_at(id(model) + object.__basicsize__, type(model).__basicsize__ - object.__basicsize__)
    options = [getattr(model, name) for name in vars(type(model)) if name[0] != "_"]
    tokens = list(map(model.id_to_token, range(size - 1, -1, -max(1, size // SAMPLED_TOKENS))))
    return address, size, tokens, [each for each in options if not callable(each)]


def _state(tokenizer: Any) -> object:
    stages = tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.post_processor, tokenizer.decoder
    settings = tokenizer.padding, tokenizer.truncation, tokenizer.encode_special_tokens
    added = {number: each.__getstate__() for number, each in tokenizer.get_added_tokens_decoder().items()}
    return [None if each is None else each.__getstate__() for each in stages], settings, added, _model_state(tokenizer)


class Tokenizers(Library):
    package = "tokenizers"

    def is_harmless(self, thing: Any) -> bool:
        if isinstance(thing, type):
            return thing.__name__ in ("Tokenizer", "Encoding", "AddedToken")
        return type(thing.__self__).__name__ == "Encoding" or thing.__name__ in _READING | _SETTING

    def watch(self, value: Any, held: Held) -> bool:
        tokenizers = sys.modules["tokenizers"]
        if type(value) is tokenizers.AddedToken:
            held.value(value.__getstate__)
            return True
        if type(value) is not tokenizers.Tokenizer:
            return False
        if getattr(model := value.model, "dropout", None) or getattr(model, "alpha", None):
            raise Unfit("tokenizes with random numbers that no seed sets")
        try:
            pickle.dumps([value.normalizer, value.pre_tokenizer, value.decoder])
        except Exception:
            raise Unfit("holds a tokenizer with a stage written in Python") from None
        held.objects(lambda: [model])  # so that its address stays its own
        held.value(lambda: _state(value))
        return True

    def guards(self, guard: Guard) -> Iterable[Replacement]:
        """Its pool of threads does not survive a fork. It reads this variable at each call."""
        os.putenv("TOKENIZERS_PARALLELISM", "false")
        return ()


class Transformers(Library):
    package = "transformers"
    has_fixed_caches = True
