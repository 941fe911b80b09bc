"""A GPU whose kernels do nothing, on which any program can run its CUDA path. See README.md."""
