"""What a model of GPU can do at best, as measured on this node."""

import fcntl
import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from gitmd.telemetry.datasheets import Resource

FILE = "peaks.json"


class Peaks(BaseModel, frozen=True):
    driver: str
    measured: float  # seconds since the epoch
    rates: dict[Resource, Annotated[float, Field(gt=0, allow_inf_nan=False)]]
    reached_percent: dict[str, Annotated[float, Field(gt=0, le=100)]] = {}  # by GPM metric, at those rates

    @property
    def complete(self) -> bool:
        return "fp32" in self.rates


class _Stored(BaseModel):
    version: Literal[1] = 1
    models: dict[str, Peaks] = {}


class PeakFile:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / FILE

    def _read(self) -> _Stored | None:
        """None if a newer gitm wrote it. A damaged file counts as empty."""
        try:
            return _Stored.model_validate_json(self.path.read_bytes())
        except ValidationError as error:
            return None if any(each["loc"] == ("version",) for each in error.errors()) else _Stored()
        except OSError:
            return _Stored()

    def get(self, model: str | None) -> Peaks | None:
        stored = self._read() if model else None
        return stored.models.get(model) if stored and model else None

    def put(self, model: str, peaks: Peaks) -> None:
        draft = self.path.with_suffix(".draft")
        with self.path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (stored := self._read()):
                raise OSError(f"{self.path} is from a newer gitm")
            draft.write_text(_Stored(models=stored.models | {model: peaks}).model_dump_json(indent=1))
            os.replace(draft, self.path)
