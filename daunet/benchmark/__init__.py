"""`daunet_benchmark`: the grid of trials, their execution, the statistics and the report."""
