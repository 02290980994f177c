"""Goes between a stored `Schedule` and a family's typed decisions."""

from typing import ClassVar, Self

from tuner.plan import Schedule


class RuleDecisions:
    """The base of a frozen dataclass whose fields are one rule's decisions."""

    rule: ClassVar[str]

    @classmethod
    def of(cls, schedule: Schedule) -> Self:
        return cls(**schedule.as_dict())

    @property
    def schedule(self) -> Schedule:
        return Schedule.of(self.rule, vars(self))
