"""gitmd's configuration file."""

import os
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from gitmd.policy import document

DEFAULT_FILE = "/etc/gitm/gitmd.yaml"


def _socket(path: str) -> str:
    if len(os.fsencode(os.path.abspath(path))) > 107:
        raise ValueError("a socket's path may have at most 107 bytes")
    return os.path.abspath(path)


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal["1"] = "1"
    socket: Annotated[str, AfterValidator(_socket)] = "/run/gitm/gitmd.sock"
    state_dir: Annotated[str, AfterValidator(os.path.abspath)] = "/var/lib/gitm"
    ledger_url: str | None = None
    measure_peaks: bool = True
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(lambda v: str(v).lower())] = (
        "info"
    )


def load(path: str | None) -> Config:
    if path is None and not os.path.exists(DEFAULT_FILE):
        return Config()
    return document.parse(document.read(path or DEFAULT_FILE), path or DEFAULT_FILE, Config)
