"""Fast fits of large regressions, with coefficients that are independent along some axes."""
