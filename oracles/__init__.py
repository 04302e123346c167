"""A second opinion on the C++ reference, in NumPy. It is written from the equations and shares no code."""
