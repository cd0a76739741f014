"""Memory that keeps growing: count it by pool, attribute it to holders, and explain it."""
