"""Runs GPU-style blocks of threads, with their barriers, subgroups and shared memory, on the CPU."""
