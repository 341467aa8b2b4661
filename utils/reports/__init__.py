"""Tables, plots and drawings, made from plain data."""
