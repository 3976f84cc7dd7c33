"""Programs that the MPI tests start on several ranks."""
