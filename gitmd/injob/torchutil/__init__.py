"""The state of the process, and comparing, copying and taking apart tensors and other values."""
