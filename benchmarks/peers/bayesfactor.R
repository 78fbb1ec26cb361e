# Times BayesFactor on one question, for questions.py. Arguments: a CSV, and the question's name.
# Prints the seconds of the first call, those of a second, and the largest error reported.
suppressMessages(library(BayesFactor))
options(BFprogress = FALSE)
args <- commandArgs(trailingOnly = TRUE)
d <- read.csv(args[1], stringsAsFactors = TRUE)
d$id <- factor(d$id)
set.seed(1)

slopes <- function(text) lmBF(as.formula(text), d, whichRandom = "id")
ask <- switch(args[2],
  "t-test" = function() list(ttestBF(formula = y ~ a, data = d)),
  "ANOVA" = function() list(anovaBF(y ~ a * b * c, d)),
  "random slopes" = function() list(slopes("y ~ b + id + b:id") / slopes("y ~ id + b:id"))
)
first <- system.time(found <- ask())[["elapsed"]]
second <- system.time(ask())[["elapsed"]]
cat("\n", first, second, max(sapply(found, function(one) max(extractBF(one)$error))), "\n")
