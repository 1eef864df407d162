"""One walk over each user's events: from a bucket's enrolments to the moments of its cells."""
