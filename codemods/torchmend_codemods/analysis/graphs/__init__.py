"""Whether an autograd graph is alive, and what it has saved."""
