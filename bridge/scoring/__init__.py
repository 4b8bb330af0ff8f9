"""From lattices and references to word error rates, as Kaldi's scoring script reports them."""
