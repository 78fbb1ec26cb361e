# Times BayesFactor on one question, for questions.py. Arguments: a CSV, and the question's name.
# Prints the seconds of the first call, those of a second, and the largest error reported.
suppressMessages(library(BayesFactor))
options(BFprogress = FALSE)
args <- commandArgs(trailingOnly = TRUE)
d <- read.csv(args[1], stringsAsFactors = TRUE)
d$id <- factor(d$id)
set.seed(1)

slopes <- function(text, scale) lmBF(as.formula(text), d, whichRandom = "id", rscaleFixed = scale)
ask <- switch(args[2],
  "t-test" = function() list(ttestBF(formula = y ~ a, data = d)),
  "ANOVA" = function() list(anovaBF(y ~ a * b * c, d)),
  "random slopes" = function() list(slopes("y ~ b + id + b:id", 0.5) / slopes("y ~ id + b:id", 0.5)),
  "their curve" = function() {
    null <- slopes("y ~ id + b:id", 0.5)
    lapply(seq(0.05, 1.5, length.out = 100), function(r) slopes("y ~ b + id + b:id", r) / null)
  }
)
first <- system.time(found <- ask())[["elapsed"]]
second <- if (first < 20) system.time(ask())[["elapsed"]] else first
cat("\n", first, second, max(sapply(found, function(one) max(extractBF(one)$error))), "\n")
