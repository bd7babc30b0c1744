"""All that gitmd may import from here: the lever registry, the spool's messages and the statistics. No PyTorch."""
