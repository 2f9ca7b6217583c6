algorithm: cox
dataset: patients
params:
  formula: Surv(years, died) ~ C(treatment, ref='surgery alone') + age + sex + stage + albumin + strata(site)
