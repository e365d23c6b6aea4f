"""`python -m gpu_share` is the `gpu-share` command."""

from gpu_share._cli import main

if __name__ == "__main__":
    main()
