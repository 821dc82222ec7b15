# Fits a line, stores the result, and starts children in two ways.
set.seed(1)
x <- runif(100)
file <- tempfile()
saveRDS(coef(lm(3 * x + rnorm(100) ~ x)), file)
squares <- unlist(parallel::mclapply(1:4, function(n) n * n, mc.cores = 2))
words <- c(signif(readRDS(file), 8), squares, system("echo a child", intern = TRUE))
cat(paste0(paste(words, collapse = " "), "\n"))
