"""A bucket's users: from assignment rows to enrolments, and from those to the cells whose results are wanted."""
