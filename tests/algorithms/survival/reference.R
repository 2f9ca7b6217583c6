# Writes patients.csv, which is simulated, and what R's package survival makes of it: reference.json.
# Run it in this folder with Rscript. It needs survival and jsonlite.
suppressMessages({library(survival); library(splines); library(jsonlite)})
set.seed(3)
n <- 400
d <- data.frame(
  centre = sample(c("a", "b", "c", "d"), n, TRUE, c(.35, .25, .2, .2)),
  arm = sample(c("control", "high", "low"), n, TRUE),
  sex = sample(c("f", "m"), n, TRUE),
  age = round(rnorm(n, 62, 10)),
  marker = round(rlnorm(n), 2),
  copies = sample(c(1, 2, 3), n, TRUE),
  sampling = sample(c(0.6, 1.3, 2.4), n, TRUE),
  family = sample(25, n, TRUE)
)
d$family <- paste0(d$centre, d$family)
rate <- exp(0.03 * (d$age - 62) - 0.5 * (d$arm == "high") + 0.3 * log(d$marker) + 0.4 * (d$centre == "b"))
death <- ceiling(rexp(n, rate / 30))
censoring <- ceiling(runif(n, 0, 90))
d$months <- pmin(death, censoring)
d$died <- as.integer(death <= censoring)
d$entry <- floor(d$months * runif(n) * (runif(n) < 0.6))
d$marker[sample(n, 24)] <- NA
write.csv(d, "patients.csv", row.names = FALSE, na = "", quote = FALSE)

tight <- coxph.control(eps = 1e-12, toler.chol = 1e-14, iter.max = 50)
cox <- function(m, transform = "identity") list(
  estimate = I(unname(coef(m))), std_error = I(unname(sqrt(diag(vcov(m))))), n = m$n, events = m$nevent,
  null_log_likelihood = m$loglik[1], log_likelihood = m$loglik[2],
  concordance = unname(m$concordance["concordance"]),
  zph = unname(cox.zph(m, transform = transform)$table[, "chisq"])
)
by_centre <- Surv(months, died) ~ arm + age + log(marker) + strata(centre)
one <- Surv(months, died) ~ arm + age + log(marker)
late <- Surv(entry, months, died) ~ arm + age + strata(centre)
r <- list(
  "by centre" = cox(coxph(by_centre, d, control = tight)),
  "by centre, Breslow" = cox(coxph(by_centre, d, ties = "breslow", control = tight)),
  "by centre, log of time" = cox(coxph(by_centre, d, control = tight), "log"),
  "by centre, whole weights" = cox(coxph(by_centre, d, weights = copies, control = tight)),
  "by centre, sampling weights" = cox(coxph(by_centre, d, weights = sampling, control = tight)),
  "by centre and sex" = cox(coxph(update(by_centre, ~ . + strata(sex)), d, control = tight)),
  "late entry, clustered" = cox(coxph(late, d, cluster = family, control = tight)),
  "offset" = cox(coxph(Surv(months, died) ~ arm * sex + offset(age / 50) + strata(centre), d, control = tight)),
  "spline" = cox(coxph(
    Surv(months, died) ~ arm + ns(age, knots = c(55, 68), Boundary.knots = c(40, 85)) + strata(centre),
    d, control = tight)),
  "one baseline" = cox(coxph(one, d, control = tight)),
  "one baseline, Breslow, clustered" = cox(coxph(one, d, ties = "breslow", cluster = family, control = tight)),
  "by sex, late entry, sampling weights" = cox(coxph(
    Surv(entry, months, died) ~ arm + age + strata(sex), d, weights = sampling, control = tight))
)
complete <- d[!is.na(d$marker), ]
r$"likelihood ratios" <- drop1(coxph(by_centre, complete, control = tight), ~ arm + age + log(marker), test = "Chisq")$LRT[-1]
r$"in each sex" <- lapply(split(d, d$sex), function(part) cox(coxph(Surv(months, died) ~ arm + age + strata(centre), part, control = tight)))
r$"in each centre" <- lapply(split(d, d$centre), function(part) cox(coxph(Surv(months, died) ~ age + sex, part, control = tight)))

curves <- function(fit, ...) {
  s <- summary(fit, ...)
  list(time = s$time, at_risk = s$n.risk, survival = s$surv, std_error = s$std.err, conf_low = s$lower,
       conf_high = s$upper, medians = unname(rbind(s$table)[, c("median", "0.95LCL", "0.95UCL"), drop = FALSE]))
}
years <- c(0, 12, 24, 36)
r$"curve" <- curves(survfit(Surv(months, died) ~ 1, d))
r$"curves by arm" <- curves(survfit(Surv(months, died) ~ arm, d), times = years)
r$"curves by arm"$logrank <- survdiff(Surv(months, died) ~ arm, d)$chisq
r$"curves by centre" <- curves(survfit(Surv(months, died) ~ centre, d), times = years[1:3])
r$"curves, whole weights" <- curves(survfit(Surv(months, died) ~ arm, d, weights = copies), times = years)
r$"curves, whole weights"$logrank <- survdiff(Surv(months, died) ~ arm, d[rep(1:n, d$copies), ])$chisq
r$"curves, sampling weights" <- curves(survfit(Surv(months, died) ~ arm, d, weights = sampling, robust = TRUE), times = years)
lines <- sapply(names(r), function(name) paste0('"', name, '": ', toJSON(r[[name]], digits = I(12), auto_unbox = TRUE, na = "null")))
writeLines(c("{", paste(lines, collapse = ",\n"), "}"), "reference.json")
