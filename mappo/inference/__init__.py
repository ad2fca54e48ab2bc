"""Playing with a trained policy: evaluation, fixed players, export and video."""
