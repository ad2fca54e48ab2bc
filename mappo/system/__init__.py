"""The process and its machine: CPUs, threads, signals, ranks and import strings."""
