"""Many Python environments as one batch, stepped in this process or in workers."""
