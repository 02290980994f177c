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
        """A frozen dataclass sets its fields one by one, which is ten times as slow as this."""
        if (values := schedule.as_dict()).keys() != cls.__dataclass_fields__.keys():
            return cls(**values)
        decisions = object.__new__(cls)
        object.__setattr__(decisions, "__dict__", values)
        return decisions

    def but(self, **changes: int) -> Self:
        """As `dataclasses.replace`, which would take a third of the time of listing a workload's seeds."""
        if len(values := vars(self) | changes) > len(vars(self)):
            raise TypeError(f"{self.rule} has no decision {min(changes.keys() - vars(self).keys())}")
        changed = object.__new__(type(self))
        object.__setattr__(changed, "__dict__", values)
        return changed

    @property
    def schedule(self) -> Schedule:
        return Schedule.of(self.rule, vars(self))
