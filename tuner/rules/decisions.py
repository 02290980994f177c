"""Goes between a stored `Schedule` and a family's typed decisions."""

from dataclasses import MISSING, fields
from typing import Any, ClassVar, Self

from tuner.plan import Schedule


class RuleDecisions:
    """The base of a frozen dataclass whose fields are one rule's decisions."""

    rule: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in fields(cls)]

    @classmethod
    def defaults(cls) -> dict[str, int]:
        return {field.name: field.default for field in fields(cls) if field.default is not MISSING}

    @classmethod
    def of(cls, schedule: Schedule) -> Self:
        values = schedule.as_dict()
        return cls._holding(values) if values.keys() == cls.__dataclass_fields__.keys() else cls(**values)

    @classmethod
    def _holding(cls, values: dict[str, int]) -> Self:
        """Takes a value for every field. A frozen dataclass would set them one by one, which is slower."""
        decisions = object.__new__(cls)
        object.__setattr__(decisions, "__dict__", values)
        return decisions

    def but(self, **changes: int) -> Self:
        """As `dataclasses.replace`, which would take a third of the time of listing a workload's seeds."""
        if len(values := vars(self) | changes) > len(vars(self)):
            raise TypeError(f"{self.rule} has no decision {min(changes.keys() - vars(self).keys())}")
        return self._holding(values)

    @property
    def schedule(self) -> Schedule:
        return Schedule.of(self.rule, vars(self))
