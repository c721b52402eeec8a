"""The write side of datasets: scans and masks are found, checked, staged and committed as one transaction."""
