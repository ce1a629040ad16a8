"""Network architectures that cfxlab defines or wraps."""
