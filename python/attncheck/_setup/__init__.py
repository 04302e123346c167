"""Workers import a kernel anew. This gives them what the caller of `gate` has changed in it."""
