"""One class per Python API. Each makes its environment a `Game`, which answers with `Report`s."""
