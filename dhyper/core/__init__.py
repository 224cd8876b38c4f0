"""Dask graphs: block streams, tree reductions, memory budgets and checkpoints."""
