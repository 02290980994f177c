"""The C++ launcher: its source, its build, and the words that it reads a plan from."""
