# Writes visits.csv, a simulated table, and expected.json, R's fits of it. Run it in this folder.
# Needs MASS, sandwich and jsonlite.
suppressMessages({library(MASS); library(sandwich); library(splines); library(jsonlite)})
set.seed(7)
id <- sort(sample(90, 360, TRUE)); n <- length(id); own <- rnorm(90, sd = 0.5)[id]
d <- data.frame(id, sex = sample(c("f", "m"), 90, TRUE)[id], arm = sample(c("a", "b", "c"), n, TRUE),
                age = round(rnorm(n, 60, 10), 2), w = sample(3, n, TRUE), years = round(runif(n, 1, 3), 2))
eta <- with(d, 0.03 * (age - 60) + 0.4 * (arm == "b") * (sex == "m") + own)
d$level <- round(exp(eta) * rgamma(n, 4), 3); d$died <- rbinom(n, 1, plogis(eta))
d$falls <- rnbinom(n, size = 2, mu = d$years * exp(eta)); d$slips <- rnbinom(n, size = 150, mu = 200 + d$age)
d$centre <- 1 + (id > 30) + (id > 55)
write.csv(d, "visits.csv", row.names = FALSE, quote = FALSE)

exact <- glm.control(epsilon = 1e-15, maxit = 200)
# A second fit takes the working weights at the final estimates.
fit <- function(formula, family, data = d, ...) {
  first <- glm(formula, family, data, weights = w, control = exact)
  suppressWarnings(glm(formula, family, data, weights = w, control = exact, start = coef(first)))
}
errors <- function(v) unname(sqrt(diag(v)))
describe <- function(m) list(
  estimate = unname(coef(m)), model = errors(vcov(m)), p_value = unname(coef(summary(m))[, 4]),
  HC0 = errors(vcovHC(m, "HC0")), HC1 = errors(vcovHC(m, "HC1")), HC3 = errors(vcovHC(m, "HC3")),
  "cluster HC0" = errors(vcovCL(m, d$id, "HC0")), "cluster HC1" = errors(vcovCL(m, d$id, "HC1")),
  deviance = deviance(m), null_deviance = m$null.deviance, aic = AIC(m), theta = m$theta,
  lr = { t <- drop1(m, test = "LRT"); list(term = I(rownames(t)[-1]), df = I(t$Df[-1]), p_value = I(t[-1, ncol(t)])) })
counts <- function(formula) glm.nb(formula, d, weights = w, control = glm.control(1e-13, 200))
models <- list(
  gaussian = fit(level ~ age + arm * sex, gaussian), binomial = fit(died ~ age + arm * sex, binomial),
  probit = fit(died ~ age + arm, binomial("probit")), gamma = fit(level ~ age + arm, Gamma("log")),
  quasibinomial = fit(died ~ age + arm, quasibinomial), quasipoisson = fit(falls ~ age + arm + offset(log(years)), quasipoisson),
  negative_binomial = counts(falls ~ age + arm + offset(log(years))), "large theta" = counts(slips ~ age + arm))
r <- lapply(models, describe)

rcs <- function(x, k) {
  cube <- function(t) pmax(x - t, 0)^3; a <- k[length(k) - 1]; b <- k[length(k)]
  cbind(x, sapply(head(k, -2), function(t) cube(t) - (cube(a) * (b - t) - cube(b) * (a - t)) / (b - a)) / (b - k[1])^2)
}
new <- data.frame(age = c(5, 47.5, 60, 140), arm = "b")
r$splines <- lapply(list(
  "ns(age, df=4)" = died ~ ns(age, df = 4), "ns(age, 1)" = died ~ ns(age, 1), "ns(age, df=2)" = died ~ ns(age, 2),
  "ns(age, df=3)" = died ~ ns(age, 3), "ns(age, df=7)" = died ~ ns(age, 7),
  "ns(log(age), knots=[4, 4.1])" = died ~ ns(log(age), knots = c(4, 4.1)),
  "ns(age, df=3, boundary=[45, 70])" = died ~ ns(age, df = 3, Boundary.knots = c(45, 70)),
  "arm * ns(age, knots=60, Boundary.knots=c(40, 80))" = died ~ arm * ns(age, knots = 60, Boundary.knots = c(40, 80)),
  "ns(age, df=3):arm" = died ~ ns(age, df = 3):arm,
  "rcs(age, knots=[45, 55, 62, 75])" = died ~ rcs(age, c(45, 55, 62, 75)),
  "rcs(age, 3)" = died ~ rcs(age, quantile(d$age, c(.1, .5, .9))),
  "rcs(age)" = died ~ rcs(age, quantile(d$age, c(.05, .275, .5, .725, .95)))
), function(f) { m <- fit(f, binomial); list(estimate = unname(coef(m)), predicted = unname(predict(m, new, "response"))) })
write_json(r, "expected.json", digits = 12, auto_unbox = TRUE, na = "null", null = "null")
