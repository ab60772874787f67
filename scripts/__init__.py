"""What stands on the five. Each command is run as `python -m icdt NAME`."""
