"""RoPE and merging: their decorators, their asserts, and how their functions are called."""
