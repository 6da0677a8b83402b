"""Sample calls of every op, and the check of a card against NumPy that is built on them."""
