"""What is built on least squares: robust covariances, covariates and ridge."""
