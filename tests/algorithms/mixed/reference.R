# Simulates visits.csv, and writes lme4's fits of it to reference.json. Run it in this folder.
suppressMessages({library(lme4); library(jsonlite)})
set.seed(7)
id <- rep(1:60, sample(1:9, 60, TRUE))
n <- length(id)
d <- data.frame(id, centre = letters[id %% 5 + 1], age = sample(40:80, 60, TRUE)[id], x = round(rnorm(n), 2),
                arm = sample(c("control", "drug"), n, TRUE), w = sample(1:6, n, TRUE))
eta <- with(d, 0.5 * x + 0.02 * (age - 60) - 0.4 * (arm == "drug") + rnorm(60)[id] + rnorm(5, sd = 0.7)[id %% 5 + 1])
d$level <- round(100 + 5 * eta + rnorm(n, sd = 4), 1)
d$ill <- rbinom(n, 1, plogis(eta))
d$cases <- rbinom(n, d$w, plogis(eta))
d$count <- rpois(n, d$w * exp(eta / 2))
write.csv(d, "visits.csv", row.names = FALSE, quote = FALSE)

linear <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-12))
general <- glmerControl(optimizer = "bobyqa", tolPwrss = 1e-13, optCtrl = list(rhoend = 1e-10))
fits <- list(
  reml = lmer(level ~ x + age + arm + (1 | id), d, control = linear),
  weighted_ml = lmer(level ~ x + age + arm + offset(w) + (1 | id), d, REML = FALSE, weights = w, control = linear),
  site = lmer(level ~ x + age + arm + (1 | centre), d, control = linear),
  no_intercept = lmer(level ~ 0 + x + age + (1 | id), d, weights = w, control = linear),
  laplace = glmer(ill ~ x + I((age - 60) / 10) + arm + (1 | id), d, binomial, control = general),
  three_nodes = glmer(ill ~ x + arm + (1 | id), d, binomial, nAGQ = 3, control = general),
  many_nodes = glmer(ill ~ x + arm + (1 | id), d, binomial, nAGQ = 20, control = general),
  trials = glmer(cbind(cases, w - cases) ~ x + arm + (1 | centre), d, binomial, control = general),
  poisson = glmer(count ~ x + arm + offset(log(w)) + (1 | id), d, poisson, control = general)
)
summarise <- function(m) list(estimate = unname(fixef(m)), std_error = unname(sqrt(diag(as.matrix(vcov(m))))),
                              variances = I(as.data.frame(VarCorr(m))$vcov), log_likelihood = c(logLik(m)), aic = AIC(m))
write_json(lapply(fits, summarise), "reference.json", digits = 10, auto_unbox = TRUE, pretty = TRUE)
