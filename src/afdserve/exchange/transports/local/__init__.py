"""The FFN rank maps the lane, and reads and writes it in place."""
