"""How much memory a frontend's metadata takes, and when it will run out: for Shoal, Doris and StarRocks."""
