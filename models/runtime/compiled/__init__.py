"""Both networks as a CPU serves them. Their torch modules are the reference, and tests compare the two.

A request is too small for torch, whose time goes to starting its few hundred operations.
"""
