"""The methods that keep work within a budget.

Nothing here imports a framework, reads a setting or keeps a global. A guard is given a function to run, a way to
measure it and a `MemorySource`, so it can be tested with NumPy and a made-up device.
"""
