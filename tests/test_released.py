"""What users stored with a release still opens. Never rewrite the files in tests/released."""

import stablib
from stablib import measurements
from stablib.display import plots
from stablib.experiments.fingerprint import fingerprint
from stablib.measurements import distances
from stablib.training.models import mlp


def test_a_users_function_keeps_the_fingerprint_that_its_results_are_stored_under():
    # Code differs between releases of Python, so these are the things that code may read.
    assert fingerprint([measurements, measurements.accuracies, mlp]) == "763ca2954da5b3e2"
    read = [stablib, stablib.pgd, stablib.measure_stability, stablib.model_norms, plots]
    read += [stablib.certified_radius, measurements.weight_norms, measurements.gaps_and_norms]
    assert fingerprint([*read, distances.unpacked, distances]) == "baf94dc618d40aa2"
