"""Finding this user's live runs and talking to them, from any process. Nothing here imports torch."""

from stepwell.remote.client import ask, live_runs
from stepwell.remote.folder import RunAddress
from stepwell.remote.protocol import NoAnswer, RemoteError

__all__ = ["NoAnswer", "RemoteError", "RunAddress", "ask", "live_runs"]
