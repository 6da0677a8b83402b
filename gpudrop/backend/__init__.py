"""The array interface and the table of ops, with NumPy (`cpu`) and CuPy (`cuda`) behind them."""
