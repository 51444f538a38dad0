# Writes lm.json, with the sandwich package: Rscript lm.R > lm.json
set.seed(2)
n <- 24
d <- data.frame(a = round(rnorm(n, 50), 2), b = round(rexp(n), 3), w = round(runif(n, 0.5, 3), 2), g = rep(0:5, 4))
d$y <- round(2 * d$a - d$b + rnorm(n) * (1 + d$b), 3)
statistics <- function(fit) {
  s <- summary(fit)
  robust <- function(v) unname(sqrt(diag(v)))
  list(
    fit = list(
      params = unname(coef(fit)), stderr = unname(s$coefficients[, 2]), pvalue = unname(s$coefficients[, 4]),
      rse = s$sigma, r2 = s$r.squared, r2_adj = s$adj.r.squared, f = unname(s$fstatistic[1]),
      loglik = as.numeric(logLik(fit)), aic = AIC(fit), bic = BIC(fit), anova_ss = anova(fit)[1:2, 2]
    ),
    rows = lapply(list(
      leverage = hatvalues(fit), rstandard = rstandard(fit), rstudent = rstudent(fit),
      cooks = cooks.distance(fit), dffits = dffits(fit)
    ), unname),
    conf_int = unname(confint(fit)),
    prediction = unname(predict(fit, d[1:3, ], interval = "prediction", weights = 2)[, 2:3]),
    robust = c(
      sapply(paste0("HC", 0:3), function(type) robust(sandwich::vcovHC(fit, type)), simplify = FALSE),
      list(HAC = robust(sandwich::NeweyWest(fit, lag = 2, prewhite = FALSE)), cluster = robust(sandwich::vcovCL(fit, d$g)))
    )
  )
}
found <- list(
  data = d, plain = statistics(lm(y ~ a + b, d)), weighted = statistics(lm(y ~ a + b, d, weights = w)),
  origin = statistics(lm(y ~ 0 + a + b, d))
)
cat(jsonlite::toJSON(found, dataframe = "columns", digits = I(16), auto_unbox = TRUE), "\n")
