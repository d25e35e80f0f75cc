"""Many runs, trained, measured and stored."""
