"""The stores of OSv and Linux kernels, and how kernels get there."""
