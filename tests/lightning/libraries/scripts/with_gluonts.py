from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import witness
from gluonts.dataset.pandas import PandasDataset
from gluonts.model.predictor import Predictor
from gluonts.torch import DeepAREstimator

pl.seed_everything(0)
days = pd.period_range("2020-01-01", periods=60, freq="D")
frames = {series: pd.DataFrame({"target": np.random.normal(series, size=60)}, index=days) for series in range(3)}
data = PandasDataset(frames)

estimator = DeepAREstimator(
    freq="D",
    prediction_length=4,
    lags_seq=[1, 2],
    hidden_size=4,
    batch_size=4,
    num_batches_per_epoch=4,
    num_parallel_samples=3,
    trainer_kwargs={"max_epochs": 4},
)
predictor = estimator.train(data, validation_data=data, shuffle_buffer_length=6)
Path("saved").mkdir(exist_ok=True)
predictor.serialize(Path("saved"))

witness.report(
    network=predictor.prediction_net,
    predictions=np.stack([each.samples for each in predictor.predict(data)]),
    loaded=np.stack([each.samples for each in Predictor.deserialize(Path("saved")).predict(data)]),
)
