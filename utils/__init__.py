"""Everything but the networks. docs/architecture.md shows the layers."""
