# Writes clusters.json: Rscript clusters.R > clusters.json
i <- 1:90
d <- data.frame(x = sin(i^2), z = cos(3 * i) + i / 50, w = 1 + i %% 4, a = i %% 7, b = (i %/% 4) %% 9)
d$y <- d$x + sin(5 * d$a) + d$z * cos(2 * d$b) + sin(i^3 / 1000)
two_way <- function(fit) sandwich::vcovCL(fit, cluster = ~ a + b)
found <- list(data = d, plain = two_way(lm(y ~ x + z, d)), weighted = two_way(lm(y ~ x + z, d, weights = w)))
cat(jsonlite::toJSON(found, dataframe = "columns", digits = I(17)), "\n")
