import lightning.pytorch as pl
import witness
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor
from pytorch_forecasting import GroupNormalizer, QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet
from pytorch_forecasting.data.examples import generate_ar_data
from pytorch_forecasting.tuning import Tuner

pl.seed_everything(3)
frame = generate_ar_data(timesteps=30, n_series=4, seed=0).astype({"series": str})
training = TimeSeriesDataSet(
    frame[frame.time_idx < 26],
    time_idx="time_idx",
    target="value",
    group_ids=["series"],
    max_encoder_length=8,
    max_prediction_length=4,
    static_categoricals=["series"],
    time_varying_unknown_reals=["value"],
    target_normalizer=GroupNormalizer(groups=["series"]),
    min_encoder_length=4,
    randomize_length=True,
)
validation = TimeSeriesDataSet.from_dataset(training, frame, predict=True, stop_randomization=True)
train, val = training.to_dataloader(train=True, batch_size=8), validation.to_dataloader(train=False, batch_size=8)

model = TemporalFusionTransformer.from_dataset(
    training, hidden_size=4, hidden_continuous_size=2, attention_head_size=1, dropout=0.1, loss=QuantileLoss()
)
callbacks = [EarlyStopping("val_loss", patience=5), LearningRateMonitor()]
trainer = pl.Trainer(max_epochs=3, limit_train_batches=4, gradient_clip_val=0.1, callbacks=callbacks)
search = Tuner(trainer).lr_find(model, train, val, min_lr=1e-4, max_lr=0.1, num_training=4, update_attr=False)
trainer.fit(model, train, val)

best = TemporalFusionTransformer.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
witness.report(
    model=model,
    best=best,
    search=search.results["loss"],
    metrics=[value for _, value in sorted(trainer.callback_metrics.items())],
    predictions=model.predict(val),
    loaded=best.predict(val, mode="quantiles"),
)
