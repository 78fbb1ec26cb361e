# Writes brms's design matrices, names and default priors for many formulas to designs.json.
# Run it in this folder: Rscript make_designs.R. The tests need only its output.
library(brms)
set.seed(1)

rows <- 24
d <- expand.grid(f = c("a", "b", "c"), h = c("u", "v"), g = 1:4, stringsAsFactors = FALSE)
d <- d[sample(rows), ]
d$x <- round(rnorm(rows, 2, 1.5), 1)
d$w <- round(runif(rows, 1, 9), 1)
d$z <- round(rnorm(rows), 1)
d$y <- round(rnorm(rows, 20, 6), 2)
d$k <- sample(rep(c(2, 10, 0.5), 8))
d$m <- sample(rep(c("p", "q", "r", "s", "t", "T2"), 4))
d$ok <- sample(rep(c(TRUE, FALSE), 12))
d$odd <- sample(rep(c("a b", "c-d", "e/f (g)", "h+i", "j:k", "l=1.5%"), 4))
d$rt <- round(rlnorm(rows, 6, 0.4))
d$wide <- signif(rlnorm(rows, 0, 5), 3)
d$n <- sample(5:9, rows, replace = TRUE)
d$hits <- rbinom(rows, d$n, 0.4)
d$count <- rpois(rows, 4)
d$sparse <- sample(c(rep(0, 13), rpois(11, 3)))
d$split <- sample(c(rep(0, 12), 50 + rpois(12, 30)))
d$gap_x <- replace(d$x, c(2, 9), NA)
d$gap_y <- replace(d$y, c(1, 5, 6), NA)
d$gap_f <- replace(d$f, 3, NA)
d$without_a <- replace(d$y, d$f == "a", NA)
d$without_2 <- replace(d$y, d$k == 2, NA)
d$category <- factor(d$f, c("c", "unused", "a", "b"))

cases <- list()
add <- function(formulas, family = "gaussian", link = NULL, contrasts = NULL) {
  for (text in formulas) {
    data <- d
    for (name in names(contrasts)) {
      data[[name]] <- factor(data[[name]])
      contrasts(data[[name]]) <- get(contrasts[[name]], asNamespace("bayestestR"))(nlevels(data[[name]]))
    }
    arguments <- list(as.formula(text), data, family = brmsfamily(family, link))
    stan <- suppressWarnings(do.call(make_standata, arguments))
    case <- list(formula = text, family = family, link = link, contrasts = contrasts)
    # A column is kept as its product with sin(1), sin(2), ..., which any wrong value changes.
    digest <- function(column) sum(column * sin(seq_along(column)))
    case$columns <- setNames(as.list(apply(stan$X, 2, digest)), sprintf("b_%s", colnames(stan$X)))
    terms <- brmsterms(bf(as.formula(text), family = arguments$family))
    effects <- brms:::tidy_ranef(terms, suppressWarnings(brms:::validate_data(data, terms)))
    for (i in seq_len(nrow(effects))) {
      e <- effects[i, ]
      case$columns[[paste0("sd_", e$group, "__", e$coef)]] <- digest(stan[[paste("Z", e$id, e$cn, sep = "_")]])
      case$groups[[e$group]] <- digest(match(stan[[paste0("J_", e$id)]], stan[[paste0("J_", e$id)]]))
    }
    for (block in split(effects, effects$id)) if (nrow(block) > 1 && block$cor[1]) {
      case$correlated <- c(case$correlated, list(paste(c(block$group[1], block$coef), collapse = "__")))
    }
    if (!text %in% subsets || !is.null(contrasts)) {
      case$y <- digest(stan$Y)
      case$offset <- digest(if (is.null(stan$offsets)) 0 else stan$offsets)
      priors <- as.data.frame(suppressWarnings(do.call(get_prior, arguments)))
      priors <- priors[priors$prior != "", ]
      case$priors <- as.list(setNames(priors$prior, priors$class))
    }
    cases[[length(cases) + 1]] <<- Filter(length, case)
  }
}

seven <- c("f", "h", "x", "f:h", "f:x", "h:x", "f:h:x")
sums <- sapply(1:127, function(bits) paste(seven[bitwAnd(bits, 2^(0:6)) > 0], collapse = " + "))
subsets <- c(paste("y ~", sums), paste("y ~ 0 +", sums))
add(subsets)

add(paste("y ~", c(
  "1", "0 + Intercept", "0 + Intercept + f", "0 + f + Intercept", "0 + Intercept + f * h",
  "Intercept + f:h - 1", "0 + Intercept + f:x", "0 + Intercept:x + f", "0 + Intercept + ok",
  "x:z + z + x", "h:f + f + h", "x:h:f + f:h", "x:f + h:f + h", "f * h - f", "f * h - h - 1",
  "f * h * x - f:h", "x * f * h", "h:x + x:f + 0", "0 + x + h + f", "0 + x:z + z:h + f:h",
  "f/h", "f/x", "x/f", "f/h/x", "(f + h)/x", "f/(h + x)", "0 + f/x", "f/h * x", "x + h/f",
  "(f + h + x)^2", "(f + h + x + z)^3", "(z + x:h + f)^2", "(f + h) * (x + z)", "(f + h):(x + z)",
  "x + (f - 1)", "x + (0 + f)", "0 + f + 1", "f - 1 + x", "-1 + f", "(1 + f):x", "(1 + f) * x",
  "f + x - f + h + f", "z - x + h:x:z", "f:f + x:x", "x:z:f + h:f",
  "(x + x:f + h)^2", "0 + (h:x + f:x + ok)^2",
  "ok", "0 + ok", "ok * x", "ok:f", "0 + ok:x", "odd", "0 + odd:h", "m", "category", "category * h",
  "factor(k)", "0 + as.factor(k)", "factor(g):x", "factor(ok)", "k",
  "log(w) * f", "I(x^2) + I(x * z) + sqrt(w + 1)", "I(x**2) + I(x/1e3) + I(.50 * z) + I(w/100000)",
  "I(-x) + exp(z) + abs(z - 1)", "scale(x) * h", "scale(log(w))", "poly(x, 1)", "poly(x, 3) * h",
  "f:poly(w, 2)", "poly(x, 2):poly(w, 2)", "x + offset(z)", "offset(z) + offset(log(w)) + f",
  "(1 | g)", "0 + (1 | g)", "(f | g)", "(0 + f | g)", "(f - 1 | g)", "(f || g)", "(0 + f || g)",
  "(f * x || g)", "(f:h | g)", "(0 + f:h | g)", "(0 + x:h | g)", "(ok | g)", "(poly(x, 2) | g)",
  "x * h + (h * x | g)", "(h * x | g) + x * h", "(x:h + h + x | g)", "(h/x | g)",
  "0 + Intercept + f + (0 + Intercept + f | g)", "0 + Intercept + (0 + Intercept + x | g)",
  "0 + Intercept + f + (1 + f | g)", "h + (1 | g:h)", "(1 | g) + (1 | h:g)", "h + (1 | g/h)",
  "f + h + (1 | g/h/f)", "(1 | g:h) + (1 | h:g)", "(x | g) + (0 + z + w | g)",
  "(1 | g) + (0 + x | g) + (z | m)", "(x || g/h)", "(1 | g + m)", "(1 | m * h)", "(1 | h:g + g)",
  "(1 | ok)", "f + (1 | f)"
)))
add(c(
  "gap_y ~ scale(x) + poly(w, 2)", "y ~ scale(gap_x) + scale(z)", "gap_y ~ scale(gap_x) * gap_f",
  "gap_y ~ I(scale(x)^2) + (scale(z) | g)", "y ~ scale(x) + (1 | gap_f)", "scale(y) ~ gap_x",
  "gap_y ~ offset(scale(x))", "without_a ~ f", "without_a ~ category", "without_2 ~ factor(k)",
  "without_a ~ x + (category | g)", "without_a ~ 0 + category", "without_a ~ factor(f)",
  "log(rt) ~ x", "I(y - x) ~ x", "rt ~ 0 + x + (1 | g)"
))
coded <- paste("y ~", c("f", "f * h", "f:h", "0 + f * h", "f/x", "x + f:x", "0 + Intercept + f * h", "(f | g)"))
add(coded, contrasts = list(f = "contr.sum", h = "contr.sum"))
add(coded[2], contrasts = list(f = "contr.helmert"))
add(c(coded[2], "y ~ m"), contrasts = list(f = "contr.poly", m = "contr.poly"))
add(c("y ~ h", "y ~ f * h + (h | g)"), contrasts = list(h = "contr.equalprior"))

sides <- c("~ x + (x | g)", "~ 0 + x", "~ offset(z) + (1 | g)")
for (family in c("gaussian", "student", "lognormal", "shifted_lognormal")) {
  add(c(outer(c("rt", "wide"), sides, paste)), family)
}
for (family in c("poisson", "negbinomial")) {
  add(c(outer(c("count", "sparse", "split"), sides, paste)), family)
}
for (link in c("logit", "probit")) {
  add(c(outer(c("ok", "h"), sides, paste)), "bernoulli", link)
  add(paste("hits | trials(n)", sides), "binomial", link)
}

# Medians that end in 5 are common, and R rounds them in its own way.
halves <- c(-40:60, 1000:1020) / 10 + 0.05
halves <- as.numeric(sprintf("%.2f", halves))
as_json <- function(x) jsonlite::toJSON(x, auto_unbox = TRUE, digits = I(9), na = "null")
writeLines(c(
  sprintf('{"brms": "%s",', packageVersion("brms")),
  sprintf('"data": %s,', as_json(as.list(d))),
  sprintf('"rounded": %s,', as_json(cbind(halves, round(halves, 1)))),
  '"cases": [', paste(sapply(cases, as_json), collapse = ",\n"), "]}"
), "designs.json")
