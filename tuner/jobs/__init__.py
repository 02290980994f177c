"""Where builds and measurements run."""

from tuner.jobs.interface import Jobs
from tuner.jobs.local import LocalJobs

__all__ = ["Jobs", "LocalJobs"]
