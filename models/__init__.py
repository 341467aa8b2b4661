"""Networks: blocks, the detection head, and the architectures that YAML files describe."""
