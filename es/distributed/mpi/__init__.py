"""Workers that an MPI launcher has started."""
