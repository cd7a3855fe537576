"""What is replaced in PyTorch and Python during a capture. `table` lists all of it, with the reasons."""
