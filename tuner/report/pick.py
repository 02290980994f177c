"""Names a library's candidate in a way that outlives the measuring process."""

from typing import NamedTuple

CUBLASLT, CUTLASS = "cuBLASLt", "CUTLASS"


class Pick(NamedTuple):
    library: str
    name: str
    variant: str = ""

    @property
    def label(self) -> str:
        return self.variant or self.name
