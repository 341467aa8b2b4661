"""Writing a model in the formats that others run, and checking what was written."""
