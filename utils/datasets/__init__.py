"""From a dataset's description and files to checked splits."""
