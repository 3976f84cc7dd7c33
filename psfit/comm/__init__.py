"""Communication between ranks: the only package that knows MPI."""
