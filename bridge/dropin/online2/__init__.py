"""What online2-wav-nnet3-latgen-faster does: decode recordings as if they arrived a chunk at a time."""
