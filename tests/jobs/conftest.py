import time

import pytest

from stepwell import jobs


@pytest.fixture(autouse=True)
def _own_jobs(tmp_path, monkeypatch, _own_sockets):
    monkeypatch.setenv("STEPWELL_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield
    for job in jobs.find_jobs():
        job.kill()
        while job.outcome is None:
            time.sleep(0.01)
