"""What every package needs. None of it knows of arrays, models or runs."""
