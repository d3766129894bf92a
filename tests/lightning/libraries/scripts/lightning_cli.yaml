seed_everything: 7
trainer:
  max_epochs: 4
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val_loss, save_last: true}
model:
  activation: torch.nn.GELU
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 0.05}
data:
  batch_size: 8
