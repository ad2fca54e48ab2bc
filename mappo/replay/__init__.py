"""Speed from outside the algorithm: its functions are recorded once, and then replayed.

On a CPU the recording is a tape of kernel calls (`tapes.py`), and on a GPU it is a CUDA graph
(`graphs.py`). `guards.py` decides what may be replayed, and notices every change to it.
"""
