"""The operations in Numba. A step is recorded as a list of phases, which all threads work through without Python."""
