"""Where builds and measurements run."""

from tuner.jobs.interface import Fleet, Jobs
from tuner.jobs.local import LocalJobs

__all__ = ["Fleet", "Jobs", "LocalJobs"]
