"""Weights on disk: our own format, and YOLOv5's."""
