"""Read run folders and compare them. Loads neither torch nor MPI."""
