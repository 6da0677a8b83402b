"""The families that have layers of their own, a file for each. They are made only of what users have too."""
