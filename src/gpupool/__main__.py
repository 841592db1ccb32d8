"""`python -m gpupool`."""

from gpupool.cli import main

if __name__ == "__main__":
    main()
