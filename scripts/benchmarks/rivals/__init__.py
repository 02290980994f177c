"""Holds lists of workloads to targets, against the rivals of `tuner.report.rivals`."""
