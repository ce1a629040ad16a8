"""The Python API, for scripts and notebooks. It builds each method with the same code as the command line."""
