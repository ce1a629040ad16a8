"""`python -m cfxlab`."""

from cfxlab.cli import main

if __name__ == "__main__":
    main()
