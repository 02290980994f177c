"""Decides which card a run is for, and whether it can measure."""

from dataclasses import dataclass

from tuner.compiler.toolchain import toolchain
from tuner.database import Environment
from tuner.errors import CudaError
from tuner.hardware import H100, Gpu, names_card, target_named
from tuner.measure import stopwatch
from tuner.rules.families import FAMILIES
from tuner.runtime.devices import driver_version, gpu_at


@dataclass(frozen=True)
class Machine:
    gpu: Gpu
    driver: str = ""  # empty unless the card is here
    absence: str = ""  # why it is not

    def environments(self) -> dict[str, Environment]:
        return {
            name: Environment(toolchain(), family.version, stopwatch.VERSION, self.driver)
            for name, family in FAMILIES.items()
        }


def find_machine(target: str | None) -> Machine:
    """The card that is present, unless `target` names another. With neither, an H100 that is not here."""
    named = H100 if target is None else target_named(target)
    try:
        present = gpu_at(0)
    except CudaError as error:
        return Machine(named, absence=str(error))
    if target is None or names_card(target, present):
        return Machine(present, driver_version())
    return Machine(named, absence=f"the GPU here is {present.name}")
