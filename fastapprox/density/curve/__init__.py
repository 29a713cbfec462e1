"""A curve with Gaussian noise: nonlinear least squares, with a posterior."""
