# Simulates clean.csv, and writes two of its sites' own files: with haven, and with GNU PSPP.
# Run it in this folder.
set.seed(1)
n <- 480
admitted <- as.Date("2024-01-01") + sample(0:365, n, TRUE)
clean <- data.frame(
  site = rep(c("bern", "graz", "leeds", "oslo", "rome", "lyon"), each = n / 6),
  born = admitted - sample(3000:33000, n, TRUE),
  admitted,
  weight = round(rnorm(n, 76, 12), 1),
  height = round(rnorm(n, 171, 9)),
  smoker = sample(c("yes", "no"), n, TRUE, c(0.4, 0.6))
)
risk <- with(clean, as.numeric(admitted - born) / 12000 + (smoker == "yes") + weight / 40 - 4)
clean$died <- rbinom(n, 1, plogis(risk))
for (column in c("born", "weight", "smoker")) clean[[column]][seq(nchar(column) + sample(9, 1), n, 16)] <- NA
write.csv(clean, "clean.csv", row.names = FALSE, quote = FALSE, na = "")

rome <- with(clean[clean$site == "rome", ], data.frame(
  NASCITA = born, RICOVERO = as.POSIXct(paste(admitted, "14:30"), tz = "UTC"),
  PESO_G = weight * 1000, ALTEZZA = height, FUMO = ifelse(smoker == "yes", 1, 2), MORTE = died
))
haven::write_sas(rome, "rome.sas7bdat")

rows <- with(clean[clean$site == "oslo", ], paste(
  ifelse(is.na(born), ".", format(born, "%d.%m.%Y")), format(admitted, "%m/%d/%Y"),
  ifelse(is.na(weight), 999, weight), height * 10, ifelse(is.na(smoker), 9, smoker == "yes") + 0, died
))
system2("pspp", input = c(
  "DATA LIST LIST /fodt (EDATE10) innlagt (ADATE10) vekt (F5.1) hoyde_mm (F4) royker (F1) dod (F1).",
  "BEGIN DATA.", rows, "END DATA.",
  "VALUE LABELS royker 0 'Nei' 1 'Ja' 9 'Ukjent'.",
  "MISSING VALUES vekt (900 THRU HI) royker (9).",
  "SAVE OUTFILE='oslo.sav'."
))
