import lightning.pytorch as pl
import torch
import witness
from chemprop import data, models, nn
from lightning.pytorch.callbacks import ModelCheckpoint

pl.seed_everything(0)
molecules = ["C" * length + end for length in range(1, 6) for end in ("", "O", "N", "Cl")]
points = [data.MoleculeDatapoint.from_smi(each, torch.randn(1).numpy() + len(each)) for each in molecules]
training, validation = data.MoleculeDataset(points[:16]), data.MoleculeDataset(points[16:])
scaler = training.normalize_targets()
validation.normalize_targets(scaler)
train, val = data.build_dataloader(training, 4, seed=1), data.build_dataloader(validation, 4, shuffle=False)

head = nn.RegressionFFN(input_dim=8, hidden_dim=8, output_transform=nn.UnscaleTransform.from_standard_scaler(scaler))
model = models.MPNN(nn.BondMessagePassing(d_h=8, dropout=0.1), nn.MeanAggregation(), head, batch_norm=True)
saver = ModelCheckpoint("checkpoints", "best-{epoch}-{val_loss:.2f}", "val_loss", save_last=True)
trainer = pl.Trainer(max_epochs=4, logger=False, callbacks=[saver])
trainer.fit(model, train, val)

best = models.MPNN.load_from_checkpoint(saver.best_model_path)
witness.report(
    model=model,
    best=best,
    predictions=torch.cat(trainer.predict(model, val)),
    loaded=torch.cat(trainer.predict(best, val)),
)
