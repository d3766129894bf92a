"""A file of a run's transitions that outlives the process. Nothing here imports torch."""

from stepwell.journal.format import JournalError
from stepwell.journal.journal import Journal
from stepwell.journal.reader import read_journal

__all__ = ["Journal", "JournalError", "read_journal"]
