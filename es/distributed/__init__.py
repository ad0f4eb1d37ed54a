"""All MPI: launching, gathering, failing together, and keeping replicas equal."""
