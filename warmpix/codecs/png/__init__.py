"""Our own PNG decoder: its kernels, and their side on the host. docs/png.md has the method."""
