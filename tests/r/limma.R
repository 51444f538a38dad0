# Writes limma.json, with limma 3.54: Rscript limma.R > limma.json
set.seed(1)
design <- cbind(1, rep(0:1, 4), round(rnorm(8), 3))
noise <- matrix(rnorm(40 * 8), 40)
varied <- round(8 + noise * exp(rnorm(40, sd = 0.6)) + outer(rnorm(40), design[, 2]), 3)
gaps <- varied
gaps[cbind(sample(40, 30, TRUE), sample(8, 30, TRUE))] <- NA
gaps[1, ] <- c(7, 9, 8.5, rep(NA, 5))
gaps[2, ] <- NA
constant <- varied
constant[3, ] <- 8
alike <- round(qr.resid(qr(design), t(noise)), 3)
alike <- round(t(alike) / sqrt(colSums(alike^2)) * (1 + 1:40 / 400) + 5, 3)
moderated <- function(y) {
  fit <- suppressWarnings(limma::eBayes(limma::lmFit(y, design)))
  list(y = y, t = fit$t, p = fit$p.value, df = fit$df.total, df_prior = fit$df.prior, var_prior = fit$s2.prior)
}
found <- lapply(list(varied = varied, gaps = gaps, constant = constant, alike = alike), moderated)
cat(jsonlite::toJSON(c(list(design = design), found), digits = I(15), auto_unbox = TRUE, na = "string"), "\n")
