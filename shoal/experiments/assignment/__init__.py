"""Groups that follow from a hash of the user's id."""
