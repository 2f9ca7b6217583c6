algorithm: kaplan_meier
dataset: patients
params: {time: years, event: died, by: treatment}
