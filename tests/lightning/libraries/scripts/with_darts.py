import numpy as np
import torch
import witness
from darts import TimeSeries
from darts.models import NBEATSModel, RNNModel
from darts.utils.likelihood_models import GaussianLikelihood
from pytorch_lightning.callbacks import EarlyStopping
from torchmetrics import MeanAbsoluteError

values = np.sin(np.arange(80) / 3) + np.random.default_rng(0).normal(size=80) / 4
train, val = TimeSeries.from_values(values.astype("float32")).split_before(50)

nbeats = NBEATSModel(
    input_chunk_length=8,
    output_chunk_length=3,
    num_stacks=1,
    layer_widths=8,
    dropout=0.1,
    batch_size=10,
    n_epochs=3,
    random_state=1,
    model_name="nbeats",
    save_checkpoints=True,
    force_reset=True,
    torch_metrics=MeanAbsoluteError(),
    lr_scheduler_cls=torch.optim.lr_scheduler.ExponentialLR,
    lr_scheduler_kwargs={"gamma": 0.5},
    pl_trainer_kwargs={"callbacks": [EarlyStopping("val_loss", patience=5)]},
)
nbeats.fit(train, val_series=val)

# With the defaults, its name holds the time and the process's id.
rnn = RNNModel(8, training_length=11, hidden_dim=4, likelihood=GaussianLikelihood(), batch_size=10, random_state=2)
rnn.fit(train, val_series=val, epochs=3)
rnn.save("rnn.pt")

best = NBEATSModel.load_from_checkpoint("nbeats", best=True)
witness.report(
    nbeats=nbeats.model,
    rnn=rnn.model,
    best=best.model,
    epochs=[nbeats.epochs_trained, rnn.epochs_trained],
    predictions=nbeats.predict(5).values(),
    samples=rnn.predict(5, num_samples=3).all_values(),
    loaded_best=best.predict(5).values(),
    loaded=RNNModel.load("rnn.pt").predict(5, num_samples=3).all_values(),
)
