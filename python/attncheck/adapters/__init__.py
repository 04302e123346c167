"""The built-in PyTorch and JAX kernels. Each declares all that its library documents."""
