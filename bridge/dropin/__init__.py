"""What the commands that stand in for Kaldi's programs are made of."""
