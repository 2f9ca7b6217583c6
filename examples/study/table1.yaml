algorithm: describe
dataset: patients
params: {columns: [age, sex, stage, albumin], by: treatment, compare: true}
