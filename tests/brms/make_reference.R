# Simulates data.csv, and writes brms + bridgesampling's log marginal likelihoods to reference.csv.
# Run it in this folder: Rscript make_reference.R. The tests need only its output.
library(brms)
set.seed(1)

d <- expand.grid(subj = 1:14, item = 1:9)
d <- d[sample(nrow(d), 115), ]
rows <- nrow(d)
d$so <- ifelse((d$subj + d$item) %% 2 == 0, 0.5, -0.5)
d$f <- sample(c("a", "b", "c"), rows, replace = TRUE)
d$x <- round(rnorm(rows, 50, 4), 1)
d$school <- (d$subj - 1) %/% 3
d$class <- (d$subj - 1) %% 3
d$n <- sample(4:12, rows, replace = TRUE)
eta <- rnorm(14, 0, 0.6)[d$subj] + rnorm(9, 0, 0.3)[d$item] +
  d$so * (0.5 + rnorm(14, 0, 0.4)[d$subj]) + 0.4 * (d$f == "c") + 0.05 * (d$x - 50)
d$y <- round(20 + 4 * (eta + 0.6 * rt(rows, 6)), 2)
d$rt <- round(150 + rlnorm(rows, 5.5 + 0.3 * eta, 0.4))
d$ok <- rbinom(rows, 1, plogis(eta))
d$k <- rbinom(rows, d$n, pnorm(0.6 * eta))
d$count <- rnbinom(rows, mu = d$n * exp(0.5 * eta - 1), size = 5)
write.csv(d, "data.csv", row.names = FALSE, quote = FALSE)

summed <- transform(d, f = factor(f))
contrasts(summed$f) <- contr.sum(3)
b <- prior(normal(0, 1), class = b)
cases <- list(
  gaussian = list(y ~ f + x + (1 + so | subj) + (1 | item), d, gaussian(), b),
  lognormal = list(
    rt ~ so + (1 + so || subj) + (1 | item), d, lognormal(),
    b + prior(normal(0.3, 0.2), class = sigma) + prior(normal(0, 0.5), class = sd) +
      prior(exponential(4), class = sd, group = subj) +
      prior(normal(0.1, 0.1), class = sd, group = subj, coef = so)
  ),
  shifted_lognormal = list(rt ~ so + (1 | subj), d, shifted_lognormal(), b),
  student = list(y ~ x + (1 | school / class), d, student(), b),
  bernoulli = list(ok ~ so * f + (1 | subj), d, bernoulli(), b + prior(cauchy(0, 0.5), coef = so)),
  binomial = list(k | trials(n) ~ scale(x) + so + (1 | item), d, binomial("probit"), b),
  poisson = list(count ~ log(x) + offset(log(n)) + (1 | subj), d, poisson(), b),
  negbinomial = list(
    count ~ f + (1 | subj), summed, negbinomial(), b + prior(inv_gamma(0.4, 0.3), class = shape)
  ),
  uncentred = list(
    y ~ 0 + Intercept + x + (1 + f | subj), d, gaussian(),
    prior(normal(0, 10), class = b, lb = 0) + prior(lkj(2), class = cor)
  )
)

results <- NULL
for (name in names(cases)) {
  case <- cases[[name]]
  fit <- brm(
    case[[1]], case[[2]], case[[3]], case[[4]],
    chains = 2, iter = 9000, warmup = 1000, control = list(adapt_delta = 0.9),
    save_pars = save_pars(all = TRUE), refresh = 0, seed = 1
  )
  print(prior_summary(fit))
  bridge <- bridge_sampler(fit, method = "warp3", repetitions = 2, silent = TRUE)
  results <- rbind(results, data.frame(
    case = name, log_ml = round(mean(bridge$logml), 4), brms = as.character(packageVersion("brms"))
  ))
  write.csv(results, "reference.csv", row.names = FALSE, quote = FALSE)
}
