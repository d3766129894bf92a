import numpy as np
import pandas as pd
import witness
from neuralforecast import NeuralForecast
from neuralforecast.models import LSTM, NHITS

noise, days = np.random.default_rng(0), pd.date_range("2020-01-01", periods=40)
frame = pd.concat(
    pd.DataFrame({"unique_id": series, "ds": days, "y": np.sin(np.arange(40) / 3 + series) + noise.normal(size=40)})
    for series in range(8)
)
common = {"h": 4, "input_size": 8, "max_steps": 12, "batch_size": 2, "windows_batch_size": 8, "val_check_steps": 5}
models = [
    NHITS(mlp_units=[[8, 8]] * 3, dropout_prob_theta=0.1, early_stop_patience_steps=5, **common),
    LSTM(encoder_hidden_size=4, decoder_hidden_size=4, **common),
]
forecaster = NeuralForecast(models, freq="D")
forecaster.fit(frame, val_size=4)
predictions = forecaster.predict()
forecaster.save("saved", overwrite=True)

witness.report(
    nhits=forecaster.models[0],
    lstm=forecaster.models[1],
    train_losses=[each.train_trajectories for each in forecaster.models],
    val_losses=[each.valid_trajectories for each in forecaster.models],
    predictions=predictions[["NHITS", "LSTM"]].to_numpy(),
    loaded=NeuralForecast.load("saved").predict()[["NHITS", "LSTM"]].to_numpy(),
)
