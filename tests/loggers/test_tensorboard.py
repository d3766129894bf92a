"""What TensorBoard's own reader finds in the event files."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer

from stepwell.loggers import TensorBoardLogger


def test_files_that_begin_in_one_second_are_read_in_order(monkeypatch):
    monkeypatch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(8))
    logger = TensorBoardLogger("logs")
    for step in range(4):
        logger.log_metrics({"loss": 1.0}, step)
        logger.finalize("success")
    assert [each.step for each in EventAccumulator(logger.log_dir).Reload().Scalars("loss")] == [0, 1, 2, 3]
