"""The correctness gate, the stopwatch, and the process that they run in."""
