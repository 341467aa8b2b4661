"""Each command's options, defined once for its flags, its `run()` keywords and `opt.yaml`."""
