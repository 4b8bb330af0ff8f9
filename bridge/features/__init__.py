"""From audio to what a network takes: MFCCs or filterbanks, CMVN, deltas and i-vectors."""
