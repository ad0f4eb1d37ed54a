"""A host that trains alone if need be, and lends chunks to volunteers who dial in over TLS."""
