"""Jobs on the workers of a Dask cluster. Nothing else imports this package until a cluster is asked for."""

from importlib.util import find_spec

from tuner.requirements import MissingPackageError

if find_spec("distributed") is None:
    raise MissingPackageError(
        "a cluster needs Dask, which tuner's `cluster` extra brings; install it with: pip install distributed"
    )

from tuner.jobs.cluster.fleet import Cluster

__all__ = ["Cluster"]
