# From this folder: stepwell fit --config digits.yaml, then stepwell test --config digits.yaml
seed_everything: 0
model:
  class_path: digits.Classifier
  init_args:
    width: 24
    lr: 3e-3
data: digits.Digits
trainer:
  max_epochs: 45
  accelerator: cpu
  default_root_dir: runs/digits
  callbacks:
    - class_path: EarlyStopping
      init_args: {monitor: val_loss, patience: 15}
    - class_path: ModelCheckpoint
      init_args: {monitor: val_loss, save_last: true}
