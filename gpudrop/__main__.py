"""`python -m gpudrop` is the `gpudrop` command."""

from gpudrop.cli import main

if __name__ == "__main__":
    main()
