# spirals.csv is made up: three arms of a spiral, with noise.
algorithm: torch_classifier
dataset:
  parts:
    - {site: local, path: spirals.csv, shares: 2}
params:
  label: arm
  epochs: 60
  batch_size: 64
  learning_rate: 0.003
