"""Times a lever on and off in the running job, and puts it in front of PyTorch's own code."""
