"""Other libraries' interfaces on these kernels. Import the one that you need."""
