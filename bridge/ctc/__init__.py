"""CTC models through a lattice decoder: spelling words in tokens, building graphs, and greedy decoding."""
