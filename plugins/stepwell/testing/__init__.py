"""Checks that users can run on their own models."""

from stepwell.testing.resume import ResumeMismatch, check_resume

__all__ = ["ResumeMismatch", "check_resume"]
