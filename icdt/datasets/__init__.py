"""From a dataset name or path to validated arrays."""
