"""CTC models through Kaldi's decoder: spelling words in tokens, building graphs, and greedy decoding."""
