"""MAPPO itself: collect, estimate advantages, update. It knows no file, terminal or library."""
