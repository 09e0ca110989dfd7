# The peers in R: `Rscript peers.R median|huber FILE`. It prints the slopes as JSON.
arguments <- commandArgs(trailingOnly = TRUE)
rows <- nanoparquet::read_parquet(arguments[2])
y <- rows$y
X <- cbind(1, as.matrix(rows[names(rows) != "y"]))
rm(rows)
set.seed(0)
fitted <- switch(arguments[1],
  median = quantreg::rq.fit(X, y, tau = 0.5, method = "pfn"),
  huber = MASS::rlm(X, y)
)
cat('{"answer": [', paste(sprintf("%.17g", fitted$coefficients[-1]), collapse = ", "), "]}\n")
