"""`shoal serve`: a home as a service that the clients of Doris talk to."""
