"""The built-in kernels of other libraries. Each declares all that its library documents."""
