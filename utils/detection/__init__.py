"""detect.py's workflow and writers, and the Python API."""
