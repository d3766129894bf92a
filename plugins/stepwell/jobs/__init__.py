"""Training scripts that an application owns, each in a process of its own. Imports no torch."""

from stepwell.jobs.events import JobEvents
from stepwell.jobs.job import Job, JobFailed
from stepwell.jobs.launching import attach, find_jobs, launch

__all__ = ["Job", "JobEvents", "JobFailed", "attach", "find_jobs", "launch"]
