"""Where builds and measurements run."""

from tuner.jobs.interface import Fleet, Jobs
from tuner.jobs.local import LocalFleet, LocalJobs

__all__ = ["Fleet", "Jobs", "LocalFleet", "LocalJobs"]
