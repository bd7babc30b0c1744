"""A site's consent to agentic search: where the model is, and all that it may propose."""

import os
import re
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from gitmd.policy.model import Knob, Seconds, Section, Text

MAX_OPTIONS = 256
MAX_ROUNDS = 8


def _url(url: str) -> str:
    """Errors never repeat it: it may hold a password."""
    try:
        parts = urlsplit(url)
        is_plain = re.fullmatch(r"[!-~]{1,2048}", url) and not re.search(r"[@?#]", url)
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/")
    except ValueError:
        pass
    raise ValueError("expected http[s]://HOST[:PORT]/PATH, with no password or query; a key goes in api_key_file")


class Agent(Section):
    url: Annotated[str, AfterValidator(_url)]
    model: Annotated[Text, StringConstraints(max_length=200)]
    api_key_file: Annotated[Text, AfterValidator(os.path.abspath)] | None = None
    rounds: Annotated[int, Field(ge=1, le=MAX_ROUNDS)] = 3
    timeout: Annotated[Seconds, Field(le=300)] = 30.0
    allow: Annotated[tuple[Knob, ...], Field(min_length=1, max_length=32)]

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if any(knob.arg for knob in self.allow):
            raise ValueError("'allow' takes variables (env), not arguments")
        if (count := sum(len(knob.points) for knob in self.allow)) > MAX_OPTIONS:
            raise ValueError(f"'allow' has {count} values in all, and may have {MAX_OPTIONS}")
        return self

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(knob.name for knob in self.allow)
