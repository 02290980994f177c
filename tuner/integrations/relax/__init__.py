"""Serves the products of a Relax model. Importing a module here imports TVM."""
