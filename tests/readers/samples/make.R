# Writes the simulated visits.* and catalog/ with R's haven. Run it in this folder.
library(haven)
visits <- data.frame(
  id = c("001", "002", "010", "011"),
  town = c("Z\u00fcrich", "", "Bern", "Gen\u00e8ve"),
  weight = c(70.25, NA, 0.1 + 0.2, 81),
  born = as.Date(c("1950-02-28", "2000-01-01", NA, "1899-12-31")),
  seen = as.POSIXct(c("2024-01-31 08:30:00", "2024-02-01 00:00:00", NA, "1959-12-31 23:59:59"), tz = "UTC")
)
sexes <- c(male = 1, female = 2)

stata <- visits
stata$sex <- labelled(c(1, 2, tagged_na("a"), 2), c(sexes, refused = tagged_na("a")))
stata$age <- labelled(c(61, 47, tagged_na("b"), 35), c(unknown = tagged_na("b")))
write_dta(stata, "visits.dta")

spss <- visits
spss$sex <- labelled_spss(c(1, 2, 9, 2), c(sexes, refused = 9), na_values = 9)
spss$age <- labelled_spss(c(61, 47, 998, 35), c(unknown = 998), na_range = c(990, 999))
write_sav(spss, "visits.sav")
write_sav(spss, "visits.zsav", compress = "zsav")
ward <- labelled_spss(c("s", "m", "x", "o"), c(surgery = "s", medicine = "m"), na_values = "x")
write_sav(data.frame(ward), "wards.sav")

sas <- visits
sas$sex <- c("male", "female", "", "female")
sas$age <- c(61, 47, NA, 35)
write_sas(sas, "visits.sas7bdat")
write_xpt(sas, "visits.xpt", version = 5)

# make_catalog.py writes the value labels of this file.
dir.create("catalog", showWarnings = FALSE)
write_sas(data.frame(sex = structure(c(1, 2, NA, 2), format.sas = "SEX")), "catalog/sexes.sas7bdat")
