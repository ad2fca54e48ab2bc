"""One `EnvSource` for each way of stepping environments. It probes one, and then opens many."""
