"""Lower bounds: proofs that no such point is near."""
