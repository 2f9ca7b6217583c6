# Simulated patients who had surgery for colon cancer, at four hospitals.
parts:
  - {site: north, path: patients.csv}
  - site: south
    path: export.csv
    rename: {Alter: age, Geschlecht: sex, Stadium: stage}
    recode: {sex: {w: female, m: male}}
    derive: {albumin: albumin * 10}  # from g/dL to g/L
  - site: east
    path: registry.xlsx
    rename: {status: died}
    recode: {died: {alive: 0, dead: 1}}
  - {site: west, path: cohort.dta, rename: {exit_date: last_seen}}
derive:
  years: days_between(surgery, last_seen) / 365.25
cohort:
  - {name: stage II or III, where: "stage in ['II', 'III']"}
  - {name: aged 85 or under, where: age <= 85}
