"""What is searched: a module's parameters or a vector, and the domain that it must stay in."""
