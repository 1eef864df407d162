"""The work on one bucket: enrol its users, total their events, and reduce them to moments."""
