"""How much of a node's gitmd one user may take. Root and gitmd's own user have only the limit on listings."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from gitmd.policy import units
from gitmd.policy.model import Section

Count = Annotated[int, Field(ge=1, le=10**9)]
Size = Annotated[int, BeforeValidator(units.size)]


class Quotas(Section):
    connections: Annotated[int, Field(ge=1, le=2048)] = 512
    requests_per_second: Count = 200
    records_per_day: Count = 100_000
    open_runs: Count = 2048
    spool_files: Count = 20_000
    spool: Size = 8 << 30
    cache: Size = 20 << 30
    listing: Annotated[Size, Field(le=32 << 20)] = 16 << 20
