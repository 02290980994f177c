"""Features, the cost model, evolution, and sharing out the budget."""
