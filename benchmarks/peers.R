# The peers in R: `Rscript peers.R median|huber|smooths|effects FILE`. It prints its answer as JSON.
arguments <- commandArgs(trailingOnly = TRUE)
rows <- nanoparquet::read_parquet(arguments[2])
set.seed(0)

slopes <- function(fit) {
  y <- rows$y
  X <- cbind(1, as.matrix(rows[names(rows) != "y"]))
  rm(rows, envir = globalenv())
  fit(X, y)$coefficients[-1]
}

smooths <- function() {
  suppressMessages(library(mgcv))
  formula <- y ~ s(a, bs = "cr", k = 20) + s(b, bs = "cr", k = 20) + s(c, bs = "cr", k = 20) + s(d, bs = "cr", k = 20)
  sqrt(bam(formula, data = rows, discrete = TRUE, nthreads = parallel::detectCores())$deviance / nrow(rows))
}

effects <- function() {
  fit <- fixest::feols(y ~ x1 + x2 | person + firm + year, rows, cluster = ~firm, nthreads = parallel::detectCores())
  c(coef(fit), fixest::se(fit))
}

answer <- switch(arguments[1],
  median = slopes(function(X, y) quantreg::rq.fit(X, y, tau = 0.5, method = "pfn")),
  huber = slopes(MASS::rlm),
  smooths = smooths(),
  effects = effects()
)
cat('{"answer": [', paste(sprintf("%.17g", answer), collapse = ", "), "]}\n")
