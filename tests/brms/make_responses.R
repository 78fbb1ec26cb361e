# Simulates responses.csv, and writes brms + bridgesampling's log marginal likelihoods, and brms's
# default priors, to responses_reference.csv. Run it in this folder: Rscript make_responses.R.
library(brms)
set.seed(2)

d <- expand.grid(subj = 1:12, item = 1:8)
d <- d[sample(nrow(d), 90), ]
rows <- nrow(d)
d$so <- ifelse((d$subj + d$item) %% 2 == 0, 0.5, -0.5)
d$x <- round(rnorm(rows, 50, 4), 1)
eta <- rnorm(12, 0, 0.6)[d$subj] + 0.6 * d$so + 0.05 * (d$x - 50)
d$rating <- findInterval(eta + rlogis(rows), c(-1.5, -0.3, 0.4, 1.8)) + 1
d$rt <- round(rnorm(rows, 400 + 40 * eta, 40) + rexp(rows, 1 / 100))
d$cost <- round(rgamma(rows, 4, 4 / exp(1 + 0.4 * eta)), 3)
d$share <- round(rbeta(rows, 8 * plogis(eta), 8 * plogis(-eta)), 4)
d$s <- round(runif(rows, 0.3, 1.2), 2)
d$y <- round(eta + rnorm(rows, 0, d$s * exp(0.5 * d$so)), 2)
d$count <- 1 + rnbinom(rows, mu = exp(0.5 + 0.5 * eta), size = 4)
d$late <- as.integer(d$rt >= 600)
d$capped <- pmin(d$rt, 600)
d$kind <- sample(c("none", "left", "right", "interval"), rows, TRUE, c(0.7, 0.1, 0.1, 0.1))
d$upper <- d$y + 0.8
d$side <- match(d$kind, c("left", "none", "right"), 2) - 2
write.csv(d, "responses.csv", row.names = FALSE, quote = FALSE)

b <- prior(normal(0, 1), class = b)
wide <- prior(normal(0, 50), class = b)
narrow <- wide + prior(normal(480, 40), class = Intercept) + prior(normal(120, 30), class = sigma)
cases <- list(
  cumulative = list(rating ~ so + x + (1 + so | subj), cumulative(), b),
  cumulative_probit = list(rating ~ so + (1 | subj) + (1 | item), cumulative("probit"), b),
  # Under the default prior, 8% of the posterior has a beta so small that Stan's density underflows.
  exgaussian = list(rt ~ so + (1 | subj), exgaussian(), wide + prior(gamma(4, 0.05), class = beta)),
  gamma = list(cost ~ so + x + (1 | subj), Gamma("log"), b),
  beta = list(share ~ so + (1 | subj), Beta(), b),
  se = list(y | se(s) ~ so + (1 + so | subj) + (1 | item), gaussian(), b),
  se_sigma = list(y | se(s, sigma = TRUE) ~ so, student(), b),
  right_censored = list(capped | cens(late) ~ so + (1 | subj), lognormal(), b),
  interval_censored = list(y | cens(kind, upper) ~ so, student(), b),
  censored_counts = list(count | cens(side) ~ so, poisson(), b),
  # With group effects, some proposals lie where Stan's truncated density is infinite.
  truncated = list(rt | trunc(lb = 250, ub = 900) ~ so, gaussian(), narrow),
  truncated_counts = list(
    count | trunc(lb = 1) ~ so, negbinomial(), b + prior(inv_gamma(0.4, 0.3), class = shape)
  ),
  sigma = list(
    bf(y ~ so + (1 | subj), sigma ~ so + s + (1 | item)), gaussian(),
    b + prior(normal(0, 1), class = b, dpar = sigma)
  ),
  phi = list(bf(share ~ so, phi ~ so), Beta(), b + prior(normal(0, 1), class = b, dpar = phi))
)

results <- NULL
for (name in names(cases)) {
  case <- cases[[name]]
  # From Stan's own starts, the bounds are so far out that their probability rounds to 0.
  init <- if (name == "truncated") function() list(Intercept = 480, sigma = 150) else NULL
  fit <- brm(
    case[[1]], d, case[[2]], case[[3]],
    chains = 2, iter = 9000, warmup = 1000, control = list(adapt_delta = 0.9), init = init, init_r = 0.5,
    save_pars = save_pars(all = TRUE), refresh = 0, seed = 1
  )
  bridge <- bridge_sampler(fit, method = "warp3", repetitions = 2, silent = TRUE)
  priors <- prior_summary(fit)
  results <- rbind(results, data.frame(
    case = name, log_ml = round(mean(bridge$logml), 4),
    defaults = paste(unique(priors$prior[priors$source == "default" & priors$prior != ""]), collapse = "; "),
    brms = as.character(packageVersion("brms"))
  ))
  write.csv(results, "responses_reference.csv", row.names = FALSE)
}
