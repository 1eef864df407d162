"""From colocated inputs to a plan, with a fragment for each bucket."""
