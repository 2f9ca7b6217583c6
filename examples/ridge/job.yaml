# points.csv is made up: y is 2a - b, with noise.
algorithm: ridge
dataset:
  parts:
    - {site: local, path: points.csv, shares: 2}
params:
  label: y
  features: [a, b]
  penalty: 5
