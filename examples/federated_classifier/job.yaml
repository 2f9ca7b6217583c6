# The files are those of examples/penguins.
algorithm: federated_classifier
dataset:
  parts:
    - {site: biscoe, path: biscoe.csv}
    - {site: dream, path: dream.csv}
    - {site: torgersen, path: torgersen.csv}
