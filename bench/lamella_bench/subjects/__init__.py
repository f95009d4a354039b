"""The things that are measured: Lamella and its peers."""
