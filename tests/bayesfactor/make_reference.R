# Simulates data.csv, and writes the log Bayes factors of BayesFactor and bayestestR, with their
# errors, to reference.csv. Run it in this folder: Rscript make_reference.R.
library(BayesFactor)
library(bayestestR)
set.seed(1)
options(BFprogress = FALSE)

d <- expand.grid(id = 1:12, a = c("a1", "a2"), b = c("b1", "b2", "b3"), repeated = 1:2)
d <- d[sample(nrow(d), 120), c("id", "a", "b")]
rows <- nrow(d)
d$c <- factor(sample(c("c1", "c2"), rows, replace = TRUE))
d$item <- sample(6, rows, replace = TRUE)
d$x <- round(rnorm(rows, 50, 8), 1)
d$z <- round(0.05 * d$x + rnorm(rows), 2)
d$w <- round(runif(rows, 0, 0.01), 5)
is_second <- d$a == "a2"
d$y <- round(600 + 40 * (
  rnorm(rows) + rnorm(12, 0, 0.6)[d$id] + is_second * (0.4 + rnorm(12, 0, 0.3)[d$id]) +
    0.3 * as.integer(d$b) + 0.3 * is_second * (d$b == "b3") + 0.03 * (d$x - 50)
), 1)
d$change <- round(rnorm(rows, 0.2), 3)
write.csv(d, "data.csv", row.names = FALSE, quote = FALSE)
d <- transform(d, id = factor(id), item = factor(item))

results <- NULL
note <- function(case, row, log_bf, error) {
  results <<- rbind(results, data.frame(case, row, log_bf = round(log_bf, 5), error = signif(error, 2)))
}
record <- function(case, found, at = 1) {
  table <- extractBF(found, logbf = TRUE)[at, ]
  note(case, "", table$bf, ifelse(is.na(table$error), 0, table$error))
}
linear <- function(text, ...) lmBF(as.formula(text), d, iterations = 4e5, ...)
random <- c("id", "item")

record("one sample", ttestBF(d$change))
record("one sample, wide", ttestBF(d$change, rscale = 1))
record("one side", ttestBF(d$change, nullInterval = c(0, Inf)))
interval <- ttestBF(d$change, nullInterval = c(-0.1, 0.1))
record("interval", interval[2] / interval[1])
record("two samples", ttestBF(formula = y ~ a, data = d))
record("one way", linear("y ~ b"))
record("interaction", linear("y ~ a * b") / linear("y ~ a + b"))
record("main effect", linear("y ~ a * b") / linear("y ~ a + a:b"))
record("regression", linear("y ~ x + z + w"))
record("one of three slopes", linear("y ~ x + z + w") / linear("y ~ z + w"))
record("product of slopes", linear("y ~ x * z") / linear("y ~ x + z"))
record("covariate", linear("y ~ b + x") / linear("y ~ x"))
record("slope by factor", linear("y ~ a * x") / linear("y ~ x + a:x"))
record("repeated measures", linear("y ~ a + id", whichRandom = random) /
  linear("y ~ id", whichRandom = random))
record("random slopes", linear("y ~ b + id + b:id", whichRandom = random) /
  linear("y ~ id + b:id", whichRandom = random))
record("random factor", linear("y ~ a + id + item", whichRandom = random, rscaleRandom = 0.5) /
  linear("y ~ a + id", whichRandom = random, rscaleRandom = 0.5))

# bayestestR gives no error, so that is the standard error of the mean of ten runs.
include <- function(case, run_fn) {
  runs <- replicate(10, run_fn(), simplify = FALSE)
  for (average in c("all", "matched")) {
    tables <- lapply(runs, bayesfactor_inclusion, match_models = average == "matched")
    values <- sapply(tables, function(table) table$log_BF)
    terms <- rownames(tables[[1]])
    kept <- terms != "id"
    note(paste(case, average), terms[kept], rowMeans(values)[kept], apply(values, 1, sd)[kept] / sqrt(10))
  }
}
include("two way", function() anovaBF(y ~ a * b, d, iterations = 4e4))
include("three way", function() anovaBF(y ~ a * b * c, d, iterations = 2e4))
include("mixed", function() anovaBF(y ~ a * b + id, d, whichRandom = "id", iterations = 4e4))
include("slopes", function() regressionBF(y ~ x + z + w, d))
results$BayesFactor <- as.character(packageVersion("BayesFactor"))
results$bayestestR <- as.character(packageVersion("bayestestR"))
write.csv(results, "reference.csv", row.names = FALSE)
