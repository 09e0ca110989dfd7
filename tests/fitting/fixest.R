# Prints fixest.csv: `Rscript fixest.R FOLDER`, on the files that panels.py writes. The figures are of fixest 0.14.2.
suppressMessages(library(fixest))
setFixest_notes(FALSE)
formulas <- c("y ~ x + z | worker", "y ~ x + z + g | worker + firm", "y ~ x + z | worker + firm + year", "y ~ x + z | worker + region^year", "y ~ x + z")
errors <- c("classical", "robust", "worker", "firm", "region,year", "worker,firm,year")
found <- NULL
for (kind in c("unbalanced", "nested", "disconnected", "chain")) {
  rows <- read.csv(file.path(commandArgs(trailingOnly = TRUE)[1], paste0(kind, ".csv")))
  for (i in seq_along(formulas)) {
    weighted <- (i + nchar(kind)) %% 2 == 0
    fit <- feols(as.formula(formulas[i]), rows, weights = if (weighted) ~w, fixef.tol = 3e-12, fixef.iter = 1e6)
    for (way in errors) {
      vcov <- switch(way, classical = "iid", robust = "hetero", as.formula(paste("~", gsub(",", "+", way))))
      table <- suppressWarnings(coeftable(fit, vcov = vcov))
      found <- rbind(found, data.frame(
        kind, formula = formulas[i], weighted, errors = way, rows = nobs(fit),
        x = table["x", 1], x_error = table["x", 2], z = table["z", 1], z_error = table["z", 2], z_p = table["z", 4],
        r2 = r2(fit, "r2"), adjusted_r2 = r2(fit, "ar2"), within_r2 = r2(fit, "wr2")
      ))
    }
  }
}
write.csv(format(found, digits = 11, trim = TRUE), stdout(), row.names = FALSE, quote = c(2, 4))
