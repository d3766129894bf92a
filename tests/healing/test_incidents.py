import csv
import logging
import warnings

import pytest

import stepwell as sw
from stepwell.healing import Incidents
from stepwell.loggers import CSVLogger
from tests.strategies.placement import Logged


def test_an_incident_is_told_everywhere_and_outlives_a_rewind_and_a_resume(caplog):
    trainer, points = sw.Trainer(max_epochs=1, heal=True, logger=CSVLogger(".", version=0)), []

    @trainer.on("train_batch.completed", durable=True)
    def meet(event):
        if not points:
            points.append(trainer.capture())
        elif event.batch_idx == 2 and not trainer.incidents:
            trainer.find_plugin(Incidents).record("leak", "mopped", "The roof leaks.", batch_idx=2)
            trainer.rewind(points[0])

    with pytest.warns(UserWarning, match="batch 2, step 3: The roof leaks") as caught, caplog.at_level(logging.INFO):
        trainer.fit(Logged())
    assert sum("roof" in str(each.message) for each in caught) == 1
    assert [(each["kind"], each["batch_idx"], each["action"]) for each in trainer.incidents] == [("leak", 2, "mopped")]
    assert "Incidents: 1 leak (mopped)" in caplog.text
    with open(f"{trainer.log_dir}/metrics.csv") as file:
        assert [float(row["incidents"]) for row in csv.DictReader(file) if row["incidents"]] == [1]
    assert "The roof leaks" in str(trainer.find_plugin(Incidents).budget_spent("No more buckets.", "leak"))

    resumed = sw.Trainer(max_epochs=2, heal=True, logger=False)
    resumed.fit(Logged(), ckpt_path=trainer.checkpoint_callback.best_model_path)
    assert resumed.incidents == trainer.incidents


def test_each_trainer_tells_of_its_incident_once(caplog):
    first, second = (sw.Trainer(heal=True, logger=False).find_plugin(Incidents) for _ in range(2))
    with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.INFO):
        warnings.simplefilter("default")
        for incidents in (first, second):
            incident = incidents.amend(incidents.record("leak", "mopped", "The roof leaks."), buckets=2)
        assert len(caught) == 2 and "roof" not in caplog.text
        second.amend(incident, action="patched")
    assert "The roof leaks. (leak: patched)" in caplog.text
