import scvi
import witness

scvi.settings.seed = 0
cells = scvi.data.synthetic_iid(batch_size=40, n_genes=12)

scvi.model.SCVI.setup_anndata(cells, batch_key="batch")
model = scvi.model.SCVI(cells, n_hidden=8, n_latent=2)
model.train(max_epochs=3, batch_size=16, train_size=0.8, early_stopping=True)
model.save("saved", overwrite=True)

annotator = scvi.model.SCANVI.from_scvi_model(model, unlabeled_category="label_0", labels_key="labels")
annotator.train(max_epochs=3, batch_size=16, train_size=0.8, n_samples_per_label=8, check_val_every_n_epoch=1)


def history_of(model):
    return [value for _, column in sorted(model.history.items()) for value in column.to_numpy(float).ravel()]


witness.report(
    scvi=model.module,
    scanvi=annotator.module,
    history=history_of(model) + history_of(annotator),
    split=annotator.validation_indices,
    latent=model.get_latent_representation(),
    predictions=annotator.predict(soft=True).to_numpy(),
    loaded=scvi.model.SCVI.load("saved", cells).get_latent_representation(),
)
