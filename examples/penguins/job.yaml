# What predicts a penguin's weight? Each island keeps its own table, and only Dream has Chinstraps.
algorithm: glm
dataset:
  parts:
    - {site: biscoe, path: biscoe.csv}
    - {site: dream, path: dream.csv}
    - {site: torgersen, path: torgersen.csv}
params:
  formula: body_mass_g ~ flipper_length_mm + species + sex
